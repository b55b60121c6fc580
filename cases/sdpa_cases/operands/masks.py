# STUB
from sdpa_cases.masks import BIASED_MASKS, visible_bias, visible_keys

__all__ = ["BIASED_MASKS", "visible_bias", "visible_keys"]
