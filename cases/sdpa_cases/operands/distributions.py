# STUB
from sdpa_cases.values import (
    _NEGATIVE_LOGIT,
    _PICK_GAP,
    FROM_NOISE,
    _bit_of_feature,
    _codes,
    _feature_sizes,
    _picking_queries,
    draw,
    shift,
)

__all__ = [
    "FROM_NOISE",
    "_NEGATIVE_LOGIT",
    "_PICK_GAP",
    "_bit_of_feature",
    "_codes",
    "_feature_sizes",
    "_picking_queries",
    "draw",
    "shift",
]
