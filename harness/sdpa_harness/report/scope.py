# STUB
from sdpa_harness.report.summary import not_tested

__all__ = ["not_tested"]
