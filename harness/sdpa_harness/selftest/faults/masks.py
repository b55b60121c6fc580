# STUB
from sdpa_harness.selftest.addressing_faults import (
    BiasScaledWithTheLogits,
    BoolAddedAsNumbers,
    CausalDroppedForOneRow,
    CausalFromBottomRight,
    EmptyRowsGiveNan,
    FiniteFillForHiddenKeys,
    FirstItemsMaskForAll,
    Fp32MaskReadAsHalf,
    FutureKeyInLateRows,
    HiddenFirstBlockGivesNan,
    KeyBroadcastIgnored,
    MaskOfKeyHead,
    PaddingAssumedOnTheRight,
    QueryBroadcastIgnored,
)

__all__ = [
    "BiasScaledWithTheLogits",
    "BoolAddedAsNumbers",
    "CausalDroppedForOneRow",
    "CausalFromBottomRight",
    "EmptyRowsGiveNan",
    "FiniteFillForHiddenKeys",
    "FirstItemsMaskForAll",
    "Fp32MaskReadAsHalf",
    "FutureKeyInLateRows",
    "HiddenFirstBlockGivesNan",
    "KeyBroadcastIgnored",
    "MaskOfKeyHead",
    "PaddingAssumedOnTheRight",
    "QueryBroadcastIgnored",
]
