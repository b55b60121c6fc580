# STUB
from sdpa_harness.results.judge import (
    _DRIFT_FACTOR,
    _DRIFT_STEP,
    _MATH_TOLERANCE,
    _TITLES,
    SIDE_CHANGES,
    Change,
    change_of,
    environment_changes,
    moved_references,
    side_change_of,
)

__all__ = [
    "SIDE_CHANGES",
    "_DRIFT_FACTOR",
    "_DRIFT_STEP",
    "_MATH_TOLERANCE",
    "_TITLES",
    "Change",
    "change_of",
    "environment_changes",
    "moved_references",
    "side_change_of",
]
