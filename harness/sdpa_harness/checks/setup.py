# STUB
from sdpa_harness.checks.calls import Setup, Timer

__all__ = ["Setup", "Timer"]
