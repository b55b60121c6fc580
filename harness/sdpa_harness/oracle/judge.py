# STUB
from sdpa_harness.oracle.compare import Oracle, Verdict, _agree_to_rounding

__all__ = ["Oracle", "Verdict", "_agree_to_rounding"]
