# STUB
from sdpa_cases.features import (
    CACHE_SCALES,
    KEYWORDS,
    LARGEST_FP8,
    Rotation,
    _per_item,
    hidden_by_position,
    keys_ahead,
    keywords,
    per_head,
    rotation,
)

__all__ = [
    "CACHE_SCALES",
    "KEYWORDS",
    "LARGEST_FP8",
    "Rotation",
    "_per_item",
    "hidden_by_position",
    "keys_ahead",
    "keywords",
    "per_head",
    "rotation",
]
