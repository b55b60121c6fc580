# STUB
from sdpa_harness.checks.invariants import (
    _JUNK_KEY_FACTOR,
    _JUNK_TIMES_FLUSH,
    _JUNK_VALUE,
    _JUNK_VALUE_OTHERWISE,
    NanTrial,
    _hidden_from_the_middle_row,
    _last_ordinary_row,
    dv_sums_to_grad_out,
    hidden_keys_change_nothing,
    nan_reaches_the_output,
    nan_trials,
    weights_sum_to_one,
)

__all__ = [
    "_JUNK_KEY_FACTOR",
    "_JUNK_TIMES_FLUSH",
    "_JUNK_VALUE",
    "_JUNK_VALUE_OTHERWISE",
    "NanTrial",
    "_hidden_from_the_middle_row",
    "_last_ordinary_row",
    "dv_sums_to_grad_out",
    "hidden_keys_change_nothing",
    "nan_reaches_the_output",
    "nan_trials",
    "weights_sum_to_one",
]
