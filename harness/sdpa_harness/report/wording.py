"""Puts kinds of findings and properties of cases into words that need no manual."""

import functools

from sdpa_cases.axes import AXES, DEFAULTS, SIZES
from sdpa_cases.facts import TENSOR_NAMES
from sdpa_cases.selection import parse_condition
from sdpa_harness.results.failures import WRONG_NUMBERS, symptom
from sdpa_harness.results.records import LESS_SEVERE, Finding, Kind, case_of

# These are the columns of the table of determinism, by the value of the axis `same_bits`.
COMPARISONS = {
    "backward": "strict backward",
    "batch": "alone or batched",
    "padded": "padded",
    "decode": "prefill or decode",
}
_FAULTS: dict[Kind, str] = {
    **LESS_SEVERE,
    "lost_normalizer": "gradients of padding rows are too large",
    "type": "a result is no plain tensor",
    "shape": "a result has the wrong shape",
    "dtype": "a result has the wrong dtype",
    "device": "a result is on the wrong device",
    "wrong_kernel": "another kernel ran than the one that was forced",
    "input_changed": "it changes an input",
    "out_of_bounds_write": "it writes outside its tensors",
    "output_overwritten": "a later call overwrites its results",
    "stale_memory": "it reads uninitialized memory",
    "not_repeatable": "equal calls give different results",
    "shared_state": "a second forward spoils the first one's gradients",
    "earlier_call": "it depends on an earlier call",
    "dropout_rate": "dropout has the wrong rate",
    "dropout_scale": "dropout scales the kept weights wrongly",
    "dropout_correlated": "dropout repeats its pattern",
    "dropout_frozen": "dropout is the same in every call",
    "dropout_backward": "the backward drops other weights than the forward",
    "left_over": "it uses data left over from an earlier call",
    "second_backward": "a second backward through the same graph is wrong",
    "autocast": "it is wrong under autocast",
    "inference_mode": "it is wrong in inference mode",
    "not_deterministic": "its gradients vary in strict deterministic mode",
    "not_batch_invariant": "it is not batch invariant, as it declares",
    "buffer_moved": "a buffer moves between steps",
    "changes_model": "it changes what is computed",
    "exception": "it raises an exception",
    "crash": "it crashes",
    "timeout": "it hangs",
    "not_reproduced": "it fails now and then",
    "process_state": "it leaves the process in another state",
    "outside_kernel": "the check broke off outside the kernel",
}
# Each of these completes "It fails when ...". Where two explain a failure equally well, the first is named.
_CLAUSES = {
    **{f"dtype={dtype}": f"the dtype is {dtype}" for dtype in AXES["dtype"].choices},
    "dtype=fp16,bf16": "the dtype is fp16 or bf16",
    "is_causal=true": "the call is causal",
    "replay=true": "a call is replayed",
    "backward=true": "gradients are needed",
    "has_mask=true": "there is a mask",
    "bool_mask=true": "the mask is boolean",
    "additive_mask=true": "the mask is additive",
    "mask_broadcasts_rows=true": "the mask has one row for all queries",
    "mask_broadcasts_keys=true": "the mask has one column for all keys",
    "empty_rows=true": "a query sees no key",
    "has_dropout=true": "dropout is on",
    "gqa=true": "K and V have fewer heads than Q",
    "explicit_scale=true": "a scale is given",
    "nonpositive_scale=true": "the scale is zero or negative",
    "kv_strides_differ=true": "K and V strides differ",
    **{f"{name}_not_contiguous=true": f"{words} is not contiguous" for name, words in TENSOR_NAMES.items()},
    **{f"{name}_last_stride_not_1=true": f"the last stride of {TENSOR_NAMES[name]} is not 1" for name in "qkv"},
    "rows_overlap=true": "rows overlap in memory",
    "v_dim_differs=true": "V has another head dim than K",
    "q_len=1": "there is one query",
    "lengths_differ=true": "the numbers of queries and keys differ",
    "fewer_queries_than_keys=true": "there are fewer queries than keys",
    "more_queries_than_keys=true": "there are more queries than keys",
    "kv_len=..15": "there are fewer than 16 keys",
    "batch=2..": "the batch has several items",
    **{f"kv_len={size + 1}..": f"there are more than {size} keys" for size in (32, 64, 128, 256, 512)},
    **{f"q_len={size + 1}..": f"there are more than {size} queries" for size in (32, 64, 128, 256, 512)},
    **{f"head_dim={size + 1}..": f"the head dim is above {size}" for size in (32, 64, 128)},
    "head_dim%8=1..": "the head dim is no multiple of 8",
    "kv_len%2=1": "the number of keys is odd",
    "q_len%2=1": "the number of queries is odd",
    **{f"kv_len%{tile}=1..": f"the number of keys is no multiple of {tile}" for tile in (16, 32, 64, 128)},
    **{f"q_len%{tile}=1..": f"the number of queries is no multiple of {tile}" for tile in (16, 32, 64, 128)},
}
_CONDITIONS = {clause: parse_condition(where) for where, clause in _CLAUSES.items()}
RANK_OF_CLAUSE = {clause: rank for rank, clause in enumerate(_CONDITIONS)}
SIZE_CLAUSES = {clause for clause, condition in _CONDITIONS.items() if condition.name in SIZES}
# The table above speaks for these axes, or they say nothing to a reader.
_UNNAMED_AXES = {*SIZES, "dtype", "causal", "grads", "dropout", "seed", "after", "pattern", "data", "requests"}
_LAYOUTS = {
    "bshd": "is transposed from (batch, length, heads, dim)",
    "sbhd": "is permuted from (length, batch, heads, dim)",
    "packed_qkv": "is a slice of a fused QKV projection",
    "packed_kv": "is a slice of a fused KV projection",
    "cache": "is the start of a longer cache",
    "padded": "has gaps between its rows",
    "stride2": "has a last stride of 2",
    "swapped": "has its last two dims swapped in memory",
    "misaligned": "starts at a misaligned address",
    "odd_rows": "has an odd row stride",
    "aligned16": "is aligned to only 16 bytes",
    "aligned64": "is aligned to only 64 bytes",
    "alternate_rows": "is every second row of a tensor",
    "overlapping": "has rows that overlap in memory",
    "stray": "has unusual strides on dims of size 1",
    "expanded": "is expanded with a stride of 0",
}
_VALUES = {
    "large": "the scores are spread widely",
    "negative": "all scores are far below zero",
    "overflow": "the products of Q and K exceed the range of fp16",
    "negative_overflow": "the products of Q and K are below the range of fp16",
    "wide": "the inputs exceed the range of fp16",
    "offset": "the values of V are far from zero",
    "constant": "all scores are equal and huge",
}


def describe_fault(finding: Finding) -> str:
    return symptom(finding) if finding.kind in WRONG_NUMBERS else _FAULTS.get(finding.kind, finding.kind)


@functools.lru_cache(maxsize=2**15)
def clauses_of(case_id: str) -> frozenset[str]:
    """Returns each clause that is true of the case."""
    case = case_of(case_id)
    if case.problem.function:
        return frozenset()
    axes = (
        _axis_clause(axis, value)
        for axis, value in case.axes().items()
        if axis not in _UNNAMED_AXES and value != DEFAULTS[axis] and not axis.endswith("_overlap")
    )
    return frozenset([*axes, *(clause for clause, condition in _CONDITIONS.items() if condition.holds(case))])


def _axis_clause(axis: str, value: object) -> str:
    if axis.endswith("_layout"):
        return f"{TENSOR_NAMES[axis.removesuffix('_layout')]} {_LAYOUTS.get(str(value), f'has the layout {value}')}"
    if axis == "values" and value in _VALUES:
        return _VALUES[str(value)]
    if axis == "mask":
        return f"the mask's pattern is {value}"
    if AXES[axis].phrase:
        return f"the call has {AXES[axis].phrase}"
    return f"{axis} is set" if value is True else f"{axis} is {value}"
