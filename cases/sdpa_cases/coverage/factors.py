"""Converts a case to a row of factors, and back. A factor is an axis, with sizes and scales sorted into classes."""

import math
from typing import Any

from sdpa_cases.axes import TENSORS
from sdpa_cases.case import Case
from sdpa_cases.coverage.space import ABSENT, Level, Row
from sdpa_cases.dice import Dice
from sdpa_cases.problem import Problem

SAME = "same"  # This level makes q_len equal to kv_len, or v_dim equal to head_dim.
TAILS = {
    "1": (1,),
    "short": (4, 7, 8, 9, 15, 16, 17),
    "whole": (128, 256, 640, 1024),
    "half": (64, 192, 704),
    "one_over": (33, 97, 129, 257),
    "one_under": (63, 127, 255, 1023),
    "ragged": (62, 261, 300, 361, 364, 368, 441),
}
SCALES = {"default": None, "1": 1.0, "positive": 0.05, "0": 0.0, "negative": -0.25}
_FIRST_TILE = 127  # K and V get at least this many rows where possible, as a stride fault can spare the first tile.


def tail(length: int) -> str:
    """Returns the class of a length, by how much of its last tile it fills."""
    if length <= 32:
        return str(length) if length <= 1 else "short"
    return {0: "whole", 64: "half"}.get(length % 128) or {1: "one_over", 31: "one_under"}.get(length % 32, "ragged")


def row_of(case: Case) -> Row:
    problem = case.problem
    masked = problem.mask != "none"
    return {
        "dtype": problem.dtype,
        "batch": str(problem.batch),
        "heads": f"{problem.heads}/{problem.kv_heads}",
        "q_len": SAME if problem.q_len == problem.kv_len else tail(problem.q_len),
        "kv_len": tail(problem.kv_len),
        "head_dim": str(problem.head_dim),
        "v_dim": SAME if problem.v_dim == problem.head_dim else "less" if problem.v_dim < problem.head_dim else "more",
        "form": f"{problem.rank}-D" if problem.broadcast == "none" else problem.broadcast,
        "values": problem.values,
        "scale": _scale_class(problem.scale),
        "mask": "causal" if problem.causal else problem.mask,
        "mask_type": problem.mask_type if masked else ABSENT,
        "mask_shape": problem.mask_shape if masked else ABSENT,
        "mask_fill": ABSENT if problem.mask_dtype == "bool" else problem.mask_fill,
        "dropout": "on" if problem.dropout else "off",
        "grads": problem.grads or "none",
        "autograd": problem.autograd if problem.grads else ABSENT,
        **{f"{tensor}_layout": _layout_class(problem, tensor, getattr(case.layouts, tensor)) for tensor in TENSORS},
    }


def _scale_class(scale: float | None) -> str:
    if scale is None:
        return "default"
    return f"{scale:g}" if scale in (0, 1) else "positive" if scale > 0 else "negative"


def _layout_class(problem: Problem, tensor: str, layout: str) -> str:
    if tensor not in problem.tensors:
        return ABSENT
    if layout[0].isdigit() or "+" in layout:
        return "stated"
    return f"{layout}:{problem.repeats(tensor)}" if layout == "expanded" and tensor != "mask" else layout


def case_of(row: Row, dice: Dice, max_scores: int) -> Case:
    """Returns a case for the row, with lengths that stay within `max_scores`, or else the shortest ones."""
    heads, kv_heads = map(int, row["heads"].split("/"))
    batch, head_dim = int(row["batch"]), int(row["head_dim"])
    room = max_scores // (batch * heads * max(1, head_dim // 32))
    keys = [length for length in TAILS[row["kv_len"]] if length >= _FIRST_TILE] or TAILS[row["kv_len"]]
    lengths = [(q, kv) for kv in keys for q in TAILS.get(row["q_len"], [kv]) if q != kv or row["q_len"] == SAME]
    q_len, kv_len = dice.pick(
        [(q, kv) for q, kv in lengths if max(q, 16) * max(kv, 16) <= room] or [min(lengths, key=math.prod)]
    )
    axes: dict[str, Any] = {
        **{axis: row[axis] for axis in ("dtype", "values", "mask_type", "mask_shape", "mask_fill", "autograd")},
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": head_dim,
        "v_dim": {"less": head_dim // 16 * 8 or head_dim // 2, "more": min(2 * head_dim, head_dim + 32)}.get(
            row["v_dim"], head_dim
        ),
        **({"rank": int(row["form"][0])} if row["form"].endswith("-D") else {"broadcast": row["form"]}),
        **({"causal": True} if row["mask"] == "causal" else {"mask": row["mask"]}),
        "window": 10 if row["mask"] == "window" else 0,
        "scale": SCALES[row["scale"]],
        "dropout": 0.25 if row["dropout"] == "on" else 0.0,
        "grads": row["grads"].removeprefix("none"),
    }
    for tensor in TENSORS:
        axes[f"{tensor}_layout"], _, repeats = row[f"{tensor}_layout"].partition(":")
        if repeats:
            axes[f"{tensor}_repeats"] = repeats
    return Case.of(**{axis: value for axis, value in axes.items() if value != ABSENT})


def cost(level: Level) -> int:
    """Returns roughly how many times a level doubles the work of a check."""
    match level:
        case "batch" | "heads", value:
            return (int(value.partition("/")[0]) - 1).bit_length()
        case "head_dim", value:
            return (int(value) // 64).bit_length()
        case "q_len", value:
            return {"1": 0, "short": 0, "whole": 3, SAME: 3}.get(value, 2)
        case "dropout", "on":
            return 2
    return 0


def is_filler(level: Level) -> bool:
    """Returns whether a level is harmless padding for a row. A single query or an unfused form can hide faults."""
    factor, value = level
    if factor in _FILLERS:
        return value in _FILLERS[factor]
    return value != "1" or factor == "batch"


_FILLERS = {
    "heads": ("2/2", "3/3", "4/2"),
    "head_dim": ("16", "32", "64"),
    "v_dim": (SAME,),
    "form": ("4-D",),
    "values": ("normal",),
    "scale": ("default",),
    "mask_fill": (ABSENT, "-inf"),
    "dropout": ("off",),
    "autograd": (ABSENT, "plain"),
}
