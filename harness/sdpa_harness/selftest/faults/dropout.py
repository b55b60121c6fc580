# STUB
from sdpa_harness.selftest.arithmetic_faults import (
    BackwardDrawsAgain,
    NeverAdvances,
    NotRescaled,
    RateTooLow,
    RepeatsInEachTile,
    SameForEveryHead,
)

__all__ = [
    "BackwardDrawsAgain",
    "NeverAdvances",
    "NotRescaled",
    "RateTooLow",
    "RepeatsInEachTile",
    "SameForEveryHead",
]
