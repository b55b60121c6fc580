# STUB
from sdpa_cases.generate.order import (
    _FURTHER_AXES,
    _PATH_FACTORS,
    _ROUNDS,
    Pairs,
    _class,
    _cost,
    _is_listed,
    _levels,
    _may_take,
    _pair_numbers,
)

__all__ = [
    "_FURTHER_AXES",
    "_PATH_FACTORS",
    "_ROUNDS",
    "Pairs",
    "_class",
    "_cost",
    "_is_listed",
    "_levels",
    "_may_take",
    "_pair_numbers",
]
