# STUB
from sdpa_cases.masks import BIASED_MASKS, PATTERNS, _four_dims, unpadded, visible_bias, visible_keys

__all__ = ["BIASED_MASKS", "PATTERNS", "_four_dims", "unpadded", "visible_bias", "visible_keys"]
