# STUB
from sdpa_harness.diagnose.shrink import (
    _CLEAR_RATIO,
    _FRESH_EVERY,
    _NEAR_MISS,
    _STATISTICAL,
    ATTEMPTS,
    MAX_REPEATS,
    SHARP_VALUES,
    STEADY_ATTEMPTS,
    Lab,
)

__all__ = [
    "ATTEMPTS",
    "MAX_REPEATS",
    "SHARP_VALUES",
    "STEADY_ATTEMPTS",
    "_CLEAR_RATIO",
    "_FRESH_EVERY",
    "_NEAR_MISS",
    "_STATISTICAL",
    "Lab",
]
