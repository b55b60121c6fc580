# STUB
from sdpa_harness.backends.loading import _ALL, BUILT_IN, for_suite, names_beside

__all__ = ["BUILT_IN", "_ALL", "for_suite", "names_beside"]
