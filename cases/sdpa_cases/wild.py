# STUB
from sdpa_cases.generate import (
    _HEAD_DIMS,
    _TAMERS,
    _TILES,
    MAX_WORK,
    _any_strides,
    _equal_features,
    _flags,
    _length,
    _sizes,
    _with_earlier_call,
    _with_layouts,
    tamer_cases,
    wild_case,
)

__all__ = [
    "MAX_WORK",
    "_HEAD_DIMS",
    "_TAMERS",
    "_TILES",
    "_any_strides",
    "_equal_features",
    "_flags",
    "_length",
    "_sizes",
    "_with_earlier_call",
    "_with_layouts",
    "tamer_cases",
    "wild_case",
]
