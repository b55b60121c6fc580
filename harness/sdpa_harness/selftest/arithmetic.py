# STUB
from sdpa_harness.selftest.variants import FlushesFp16, TruncatesBf16, Unfused

__all__ = ["FlushesFp16", "TruncatesBf16", "Unfused"]
