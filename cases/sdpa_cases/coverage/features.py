# STUB
from sdpa_cases.generate.factors import (
    _BLUNT,
    _CONTEXTS,
    _FEATURE_CONFLICTS,
    _FEATURE_FACTORS,
    _FEATURES,
    _OTHERS,
    Axes,
    _axes,
    _is_filler,
    _row,
    completing,
)

__all__ = [
    "_BLUNT",
    "_CONTEXTS",
    "_FEATURES",
    "_FEATURE_CONFLICTS",
    "_FEATURE_FACTORS",
    "_OTHERS",
    "Axes",
    "_axes",
    "_is_filler",
    "_row",
    "completing",
]
