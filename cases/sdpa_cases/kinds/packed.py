# STUB
from sdpa_cases.packed import FEATURES, MAX_CACHE_ELEMENTS, MAX_FAR, MAX_PADDING, PackedProblem

__all__ = ["FEATURES", "MAX_CACHE_ELEMENTS", "MAX_FAR", "MAX_PADDING", "PackedProblem"]
