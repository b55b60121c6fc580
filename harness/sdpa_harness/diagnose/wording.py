# STUB
from sdpa_harness.diagnose.bug_report import facts

__all__ = ["facts"]
