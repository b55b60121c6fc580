# STUB
from sdpa_harness.report.stored_runs import load

__all__ = ["load"]
