# STUB
from sdpa_harness.checks.dropout import (
    _SURPRISE,
    _THRESHOLD_STEP,
    Dropout,
    _advances,
    _chance_limit,
    _independence,
    _quick_to_transform,
    _recover_weights,
    _rescaling,
    _tested,
    _weights_without_dropout,
    examine,
    wrong_rate,
)

__all__ = [
    "_SURPRISE",
    "_THRESHOLD_STEP",
    "Dropout",
    "_advances",
    "_chance_limit",
    "_independence",
    "_quick_to_transform",
    "_recover_weights",
    "_rescaling",
    "_tested",
    "_weights_without_dropout",
    "examine",
    "wrong_rate",
]
