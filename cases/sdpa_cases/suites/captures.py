# STUB
from sdpa_cases.suites.own import from_capture

__all__ = ["from_capture"]
