# STUB
from sdpa_harness.selftest.arithmetic_faults import (
    DeltaOfFirstFeatures,
    DqTwoPercentOff,
    GroupKeepsOneHead,
    LastRowOfDkUnwritten,
    LowLseGivesNan,
    LseSavedInHalf,
    MaskGradientScaled,
    OneKeyMissingFromDq,
    RaisesForMaskGradientAlone,
    SavesOnlyLse,
)

__all__ = [
    "DeltaOfFirstFeatures",
    "DqTwoPercentOff",
    "GroupKeepsOneHead",
    "LastRowOfDkUnwritten",
    "LowLseGivesNan",
    "LseSavedInHalf",
    "MaskGradientScaled",
    "OneKeyMissingFromDq",
    "RaisesForMaskGradientAlone",
    "SavesOnlyLse",
]
