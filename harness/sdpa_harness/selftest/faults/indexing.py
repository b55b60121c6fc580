# STUB
from sdpa_harness.selftest.addressing_faults import (
    GridTooSmall,
    KeyHeadsTiled,
    LateFeaturesIgnored,
    LoneTailKeyDropped,
    MaskIndexOverflows,
    OneKeyDoubled,
    OneKeyDropped,
    SplitsAveraged,
    TailPaddingCounted,
)

__all__ = [
    "GridTooSmall",
    "KeyHeadsTiled",
    "LateFeaturesIgnored",
    "LoneTailKeyDropped",
    "MaskIndexOverflows",
    "OneKeyDoubled",
    "OneKeyDropped",
    "SplitsAveraged",
    "TailPaddingCounted",
]
