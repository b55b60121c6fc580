# STUB
from sdpa_harness.report.templates import FILTERS

__all__ = ["FILTERS"]
