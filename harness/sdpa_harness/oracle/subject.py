# STUB
from sdpa_harness.checks.calls import Subject

__all__ = ["Subject"]
