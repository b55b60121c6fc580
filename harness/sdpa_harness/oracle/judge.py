# STUB
from sdpa_harness.oracle.compare import Oracle, Verdict

__all__ = ["Oracle", "Verdict"]
