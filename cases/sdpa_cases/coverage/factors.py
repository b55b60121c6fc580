# STUB
from sdpa_cases.generate.factors import (
    _FILLERS,
    _FIRST_TILE,
    SAME,
    SCALES,
    TAILS,
    _layout_class,
    _scale_class,
    case_of,
    cost,
    is_filler,
    row_of,
    tail,
)

__all__ = [
    "SAME",
    "SCALES",
    "TAILS",
    "_FILLERS",
    "_FIRST_TILE",
    "_layout_class",
    "_scale_class",
    "case_of",
    "cost",
    "is_filler",
    "row_of",
    "tail",
]
