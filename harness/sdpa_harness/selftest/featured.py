# STUB
from sdpa_harness.selftest.features import Featured

__all__ = ["Featured"]
