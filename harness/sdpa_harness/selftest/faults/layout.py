# STUB
from sdpa_harness.selftest.addressing_faults import (
    BatchStrideFromShape,
    GradOutTakenAsContiguous,
    LastStrideTakenAsOne,
    MaskRowStrideFromShape,
    OutputWithQueryHeadDim,
    PointerRoundedDown,
    ReadsPastTheLastValue,
    ValueWithKeyRowStride,
    ZeroStrideTakenAsDense,
    restrided,
)

__all__ = [
    "BatchStrideFromShape",
    "GradOutTakenAsContiguous",
    "LastStrideTakenAsOne",
    "MaskRowStrideFromShape",
    "OutputWithQueryHeadDim",
    "PointerRoundedDown",
    "ReadsPastTheLastValue",
    "ValueWithKeyRowStride",
    "ZeroStrideTakenAsDense",
    "restrided",
]
