"""Covers every pair, and most triples, of the traits of the calls that real models make.

The arrays of `factors` spread over all that SDPA accepts. Most real faults lie in ordinary calls, so these get their
own array, with normal values and no unusual option.
"""

import math
from collections.abc import Iterable

from sdpa_cases.case import Case
from sdpa_cases.generate import Rng
from sdpa_cases.generate.covering import FactorValue, Row, Space
from sdpa_cases.generate.factors import HIDING_VALUES, SAME, row_of

SHARE_OF_TRIPLES = 0.9
_LENGTHS = {
    "short": (5, 8, 13, 16, 32),
    "whole": (128, 256),
    "half": (64, 192),
    "one_over": (33, 65, 129, 257),
    "one_under": (63, 127),
    "ragged": (50, 77, 197),
}
_MASKS = {
    "b11k": "padding",
    "b1qk": "padded_lower",
    "11qk": "lower_right",
    "qk": "lower",
    "1hqk": "all",
    "bhqk": "holes",
}
_TRAITS = {
    "dtype": ("fp16", "bf16", "fp32"),
    "mode": ("inference", "training"),
    # Vision and diffusion models have 40, 72, 80, 88, 104 and 160.
    "head_dim": ("32", "40", "48", "64", "72", "80", "88", "96", "104", "112", "128", "160", "192", "256"),
    "group": ("1", "2", "3", "4", "5", "6", "7", "8", "16"),  # This many query heads share a KV head.
    "batch": ("1", "2", "3"),  # The last stands for any larger batch.
    "q_len": (SAME, "1", *_LENGTHS),
    "kv_len": tuple(_LENGTHS),
    "mask": ("none", "causal", *_MASKS),
    "order": ("contiguous", "bshd", "sbhd", "packed_qkv"),
}
_MAX_COST, _MAX_WORK = 6, 2**20


def _cost(trait: FactorValue) -> int:
    """Returns roughly how many times a value doubles the work of a check."""
    match trait:
        case "batch" | "group", value:
            return (int(value) - 1).bit_length()
        case "head_dim", value:
            return (int(value) // 96).bit_length()
        case "q_len", value:
            return {"1": 0, "short": 0, "whole": 3, SAME: 3}.get(value, 2)
    return int(trait == ("mode", "training"))


def model_call_space() -> Space:
    return Space(_TRAITS, conflicts=(), interacting=[(trait,) for trait in _TRAITS], cost=_cost)


def model_call_rows(cases: Iterable[Case]) -> list[Row]:
    """Returns the traits of each case that a fused kernel would take, and in which no value hides a fault."""
    rows = []
    for case in cases:
        problem, row = case.problem, row_of(case)
        is_unusual = problem.unusual_form or problem.invalid != "none" or problem.v_dim != problem.head_dim
        is_strided = any(case.placements()[name].strides[-1] != 1 for name in "qkv")
        if is_unusual or is_strided or problem.dtype == "fp64" or row.items() & HIDING_VALUES:
            continue
        orders = {case.layouts.q, case.layouts.k, case.layouts.v}
        traits = {name: row[name] for name in ("dtype", "head_dim", "q_len", "kv_len")}
        traits["mode"] = "training" if problem.grads.startswith("qkv") else "inference"
        traits["group"], traits["batch"] = str(problem.heads // problem.kv_heads), str(min(problem.batch, 3))
        traits["mask"] = row["mask"] if problem.mask == "none" else problem.mask_shape
        traits["order"] = orders.pop() if len(orders) == 1 else "mixed"
        rows.append(traits)
    return rows


def missing_model_calls(cases: Iterable[Case]) -> list[Case]:
    """Returns new cases for the pairs, and then for the share of the triples, that `cases` leave uncovered."""
    space, rows, rng = model_call_space(), model_call_rows(cases), Rng(0)
    count = len(rows)
    rows += list(space.cover(rows, 2, _MAX_COST, partial=True))
    rows += list(space.cover(rows, 3, _MAX_COST, partial=True, share=SHARE_OF_TRIPLES))
    return [_case_of(row, rng) for row in rows[count:]]


def _case_of(row: Row, rng: Rng) -> Case:
    group, batch, head_dim = int(row["group"]), int(row["batch"]), int(row["head_dim"])
    kv_heads = 2 if group <= 2 or (batch == 1 and group < 8) else 1
    lengths = [
        (queries, keys)
        for keys in _LENGTHS[row["kv_len"]]
        for queries in {SAME: [keys], "1": [1], **_LENGTHS}[row["q_len"]]
        if queries != keys or row["q_len"] == SAME
    ]
    most_scores = _MAX_WORK // (batch * group * kv_heads * head_dim)
    q_len, kv_len = rng.pick(
        [each for each in lengths if math.prod(each) <= most_scores] or [min(lengths, key=math.prod)]
    )
    masking: dict[str, object] = {"causal": row["mask"] == "causal"}
    if row["mask"] in _MASKS:
        mask_type = "additive" if row["mask"] == "1hqk" else rng.pick(("bool", "additive"))
        # A lower-right triangle with more queries than keys would leave rows with no key.
        pattern = "lower" if q_len > kv_len and row["mask"] in ("b1qk", "11qk") else _MASKS[row["mask"]]
        masking = {"mask": pattern, "mask_shape": row["mask"], "mask_type": mask_type}
    return Case.of(
        **{"batch": batch, "heads": group * kv_heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len},
        **{"dtype": row["dtype"], "head_dim": head_dim, "grads": "qkv" if row["mode"] == "training" else ""},
        **{f"{tensor}_layout": row["order"] for tensor in "qkv"},
        **masking,
    )
