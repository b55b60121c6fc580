"""Converts a case to a row of factors, and back. A factor is an axis, with sizes and scales sorted into classes.

Describes which combinations of factors each kernel takes, according to torch's source.

This only guides the generation of suites. At run time, the installed torch is asked.

Generates covering arrays for each kernel. A row that several kernels take counts for all of them.

Covers the features of modern kernels, in all triples with each other and with masks, shapes, grouping and mode.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sdpa_cases.axes import NAMED_AXES, TENSORS
from sdpa_cases.case import Case
from sdpa_cases.coverage.space import ABSENT, Level, Row, Space
from sdpa_cases.dice import Dice
from sdpa_cases.operands.layouts import layout_names
from sdpa_cases.problem import Problem
from sdpa_cases.variation import applicable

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


MISALIGNED = ("misaligned", "odd_rows")
LAYOUT_FACTORS = tuple(f"{tensor}_layout" for tensor in TENSORS)
INTERACTING = (LAYOUT_FACTORS, ("mask", "mask_type", "mask_shape"), ("kv_len",), ("dtype",), ("values",), ("grads",))

Conflict = tuple[list[Level], list[Level]]
Levels = dict[str, list[str]]


def _layouts(tensor: str) -> tuple[str, ...]:
    if tensor == "mask":
        return (ABSENT, *layout_names(tensor))
    named = (name for name in layout_names(tensor) if name != "expanded")
    if tensor == "grad_out":
        return (ABSENT, *named, "expanded:bhld")
    return (*named, *(f"expanded:{dim}" for dim in "bhl"))


FACTORS: dict[str, tuple[str, ...]] = {
    "dtype": NAMED_AXES["dtype"],
    "batch": ("1", "2", "3"),
    "heads": ("1/1", "2/2", "3/3", "4/1", "4/2", "8/2", "12/2", "28/4", "32/2", "32/8"),
    "q_len": (SAME, *TAILS),
    "kv_len": tuple(TAILS),
    "head_dim": ("1", "4", "8", "16", "32", "40", "64", "96", "128", "256", "512"),
    "v_dim": (SAME, "less", "more"),
    "form": ("4-D", "3-D", "5-D", *NAMED_AXES["broadcast"][1:]),
    # Rounding leaves `constant` no right answer but a finite one, so it would cover nothing that it is paired with.
    "values": tuple(kind for kind in NAMED_AXES["values"] if kind != "constant"),
    "scale": tuple(SCALES),
    "mask": ("causal", *NAMED_AXES["mask"]),
    "mask_type": (ABSENT, "bool", "additive", "fp32"),
    "mask_shape": (ABSENT, "qk", "hqk", "b11k", "b1qk", "1hqk", "bhqk", "b1q1"),
    "mask_fill": (ABSENT, *NAMED_AXES["mask_fill"]),
    "dropout": ("off", "on"),
    "grads": ("none", "qkv", "q", "k", "v", "qkvm", "m"),
    "autograd": (ABSENT, *NAMED_AXES["autograd"]),
    **{f"{tensor}_layout": _layouts(tensor) for tensor in TENSORS},
}


def _is(factor: str, *values: str) -> list[Level]:
    return [(factor, value) for value in values]


def _is_not(factor: str, *values: str) -> list[Level]:
    return [(factor, value) for value in FACTORS[factor] if value not in values]


def _layout_is(tensors: str, *values: str) -> list[Level]:
    return [level for tensor in tensors.split() for level in _is(f"{tensor}_layout", *values)]


def _absent_with(factor: str, values: tuple[str, ...], *dependents: str) -> Iterator[Conflict]:
    for dependent in dependents:
        yield _is(factor, *values), _is_not(dependent, ABSENT)
        yield _is_not(factor, *values), _is(dependent, ABSENT)


_UNMASKED = ("none", "causal")
_EQUAL_HEADS = ("1/1", "2/2", "3/3")
_MASK_GRADIENT = _is("grads", "qkvm", "m")
_LAST_STRIDE_NOT_1 = ("stride2", "swapped")

_CONFLICTS: list[Conflict] = [
    # No valid case has these combinations.
    *_absent_with("mask", _UNMASKED, "mask_type", "mask_shape", "mask_layout"),
    *_absent_with("mask_type", (ABSENT, "bool"), "mask_fill"),
    *_absent_with("grads", ("none",), "autograd", "grad_out_layout"),
    (_MASK_GRADIENT, _is("mask_type", ABSENT, "bool")),
    (_is("dtype", "fp16"), _is("values", "wide") + _is("mask_fill", "-1e9")),
    (_is("dtype", "fp32"), _is("mask_type", "fp32")),
    (_is("q_len", "1"), _is("kv_len", "1")),
    (_is("head_dim", "1"), _is("v_dim", "less")),
    (_is("dropout", "on"), _is_not("mask_fill", ABSENT, "-inf") + _layout_is("v", "expanded:l", "overlapping")),
    (_is("form", "3-D"), _is_not("batch", "1") + _is_not("mask_shape", ABSENT, "qk", "hqk")),
    (_is("form", "kv_heads", "kv_both", "q_heads"), _is_not("heads", "2/2", "3/3")),
    # Rows this short overlap only by being misaligned.
    (_is("head_dim", "1", "4", "8"), _layout_is("q k v grad_out", "overlapping")),
    (_is("v_dim", "less"), _layout_is("v grad_out", "overlapping")),
    # In these combinations one of the levels would change nothing.
    (_is("batch", "1"), _layout_is("q k v", "expanded:b") + _is("form", "kv_batch", "kv_both", "q_batch")),
    (_is_not("batch", "1"), _layout_is("q k v grad_out", "stray")),
    (_is("heads", "1/1"), _layout_is("q", "expanded:h")),
    (_is("heads", "1/1", "4/1"), _layout_is("k v", "expanded:h")),
]

# With near ties among huge logits most outputs are within budget. With one key or a scale of 0, Q and K do not matter.
BLUNT = _is("values", "overflow", "negative_overflow") + _is("kv_len", "1") + _is("scale", "0")

_UNFUSED = _is_not("form", "4-D") + _layout_is("q k v", *_LAST_STRIDE_NOT_1)
_NOT_ON_GPU = _UNFUSED + _is("dtype", "fp64") + _layout_is("mask", *_LAST_STRIDE_NOT_1)
_ALIGNED_ROWS: list[Conflict] = [
    (_is("head_dim", "8"), _is("v_dim", "less")),
    (_is("mask_shape", "b1q1"), _is("mask_layout", "expanded")),
]

# Each kernel declines some levels outright, and some in combination. The most restrictive kernels come first.
_DECLINED: dict[str, tuple[list[Level], list[Conflict]]] = {
    "flash": (
        _NOT_ON_GPU
        + _is("dtype", "fp32")
        + _is("head_dim", "512")
        + _is_not("v_dim", SAME)
        + _is_not("mask", *_UNMASKED),
        [(_is("mask", "causal"), _is_not("q_len", SAME))],
    ),
    "cudnn": (
        _NOT_ON_GPU
        + _MASK_GRADIENT
        + _is("dtype", "fp32")
        + _is("head_dim", "1", "4", "256", "512")
        + _is("mask_shape", "hqk")
        + _is("kv_len", "1"),
        [*_ALIGNED_ROWS, (_is("head_dim", "128"), _is("v_dim", "more")), (_is("dropout", "on"), _is("q_len", "1"))],
    ),
    "efficient": (
        _NOT_ON_GPU + _is("head_dim", "1", "4") + _is_not("heads", *_EQUAL_HEADS) + _is("mask_type", "fp32"),
        _ALIGNED_ROWS,
    ),
    "cpu": (_UNFUSED + _MASK_GRADIENT + _is_not("v_dim", SAME) + _is("mask_shape", "hqk") + _is("dropout", "on"), []),
    "math": ([], []),
}
AIMS = tuple(_DECLINED)


@functools.cache
def space(aim: str, *, misaligned: bool = False) -> Space:
    declined, conflicts = _DECLINED[aim]
    left_out = {*declined, *([] if misaligned else _layout_is(" ".join(TENSORS), *MISALIGNED))}
    factors = {name: [each for each in values if (name, each) not in left_out] for name, values in FACTORS.items()}
    return Space(factors, _CONFLICTS + conflicts, INTERACTING, BLUNT)


def space_within(levels: Levels) -> Space:
    """Returns the space of a kernel that takes only these levels. V's head dim must be one of its head dims too."""
    factors = {name: [each for each in values if each not in MISALIGNED] for name, values in levels.items()}
    sizes = sorted(levels["head_dim"], key=int)
    ends = [(_is("head_dim", sizes[0]), _is("v_dim", "less")), (_is("head_dim", sizes[-1]), _is("v_dim", "more"))]
    return Space(factors, _CONFLICTS + ends * (set(sizes) != set(FACTORS["head_dim"])), INTERACTING, BLUNT)


@dataclass(frozen=True)
class Array:
    strength: int  # It covers all pairs, or all triples.
    budget: int  # The costs of a row's levels may add up to this.
    max_scores: int
    misaligned: bool = False

    def completing(self, cases: Iterable[Case], spaces: Iterable[Space] = ()) -> list[Case]:
        """Returns further cases for the pairs or triples that these leave uncovered, by default for torch's kernels."""
        rows = rows_of(cases)
        count, dice = len(rows), Dice(self.strength)
        for each in spaces or (space(aim, misaligned=self.misaligned) for aim in AIMS):
            rows += list(each.cover(rows, self.strength, cost, self.budget, is_filler))
        return [case_of(row, dice, self.max_scores) for row in rows[count:]]


def rows_of(cases: Iterable[Case]) -> list[Row]:
    """Returns a row for each case that reaches a kernel."""
    return [row_of(case) for case in cases if case.problem.invalid == "none" and not case.problem.is_empty]


PAIRS = Array(strength=2, budget=6, max_scores=50_000)
TRIPLES = Array(strength=3, budget=5, max_scores=40_000)
MISALIGNED_PAIRS = Array(strength=2, budget=6, max_scores=50_000, misaligned=True)


Axes = dict[str, Any]

_FEATURES: dict[str, dict[str, Axes]] = {
    "window": {
        "off": {},
        "left": {"left": 20},
        "tile": {"left": 64, "right": 0},
        "both": {"left": 7, "right": 40},
        "right": {"right": 3},
    },
    "softcap": {"off": {}, "on": {"softcap": 1.5}},
    **{name: {"off": {}, "on": {name: True}} for name in ("alibi", "sinks", "lse")},
}
_CONTEXTS: dict[str, dict[str, Axes]] = {
    "masking": {
        "none": {},
        "causal": {"causal": True},
        "left_padding": {"mask": "left_padding", "mask_shape": "b11k"},
        "bias": {"mask": "dead_rows", "mask_type": "additive", "mask_shape": "1hqk"},
    },
    "shape": {
        "square": {"q_len": 133},
        "fewer_queries": {"q_len": 37, "kv_len": 200},
        "more_queries": {"q_len": 100, "kv_len": 40},
        "decode": {"q_len": 1, "kv_len": 530},
        "speculation": {"q_len": 4, "kv_len": 261},
    },
    "heads": {"2/2": {"heads": 2}, "4/2": {"heads": 4, "kv_heads": 2}},
    "grads": {"none": {}, "qkv": {"grads": "qkv"}, "qkvs": {"grads": "qkvs"}},
}
_OTHERS: dict[str, dict[str, Axes]] = {
    "dtype": {name: {"dtype": name} for name in ("fp16", "bf16", "fp32")},
    "head_dim": {str(size): {"head_dim": size} for size in (32, 64, 128)},
    "batch": {str(size): {"batch": size} for size in (1, 2)},
    "values": {name: {"values": name} for name in ("normal", "large", "negative", "count", "offset")},
    "scale": {"default": {}, "given": {"scale": 0.2}},
    "layout": {"contiguous": {}, "bshd": {"q_layout": "bshd", "k_layout": "bshd", "v_layout": "packed_qkv"}},
}
_FEATURE_FACTORS = _FEATURES | _CONTEXTS | _OTHERS
_FEATURE_CONFLICTS = [([("sinks", "off")], [("grads", "qkvs")])]
# Scores of 0 leave a softcap nothing to do, and scores far below 0 give a sink all of the weight.
_BLUNT = [("values", "count"), ("values", "negative")]


def _is_filler(level: Level) -> bool:
    return level[0] not in ("values", "batch") or level[1] in ("normal", "1")


def _axes(row: Row) -> Axes:
    return {axis: value for factor, level in row.items() for axis, value in _FEATURE_FACTORS[factor][level].items()}


def _row(case: Case) -> Row:
    """Returns the most particular level of each factor that the case has."""
    axes = case.axes()
    matches = {
        factor: [level for level, wanted in levels.items() if wanted.items() <= axes.items()]
        for factor, levels in _FEATURE_FACTORS.items()
    }
    return {factor: found[-1] for factor, found in matches.items() if found}


def completing(cases: Sequence[Case]) -> Iterator[Case]:
    """Yields further cases for the triples and then the pairs that these leave uncovered."""
    factors = {factor: list(levels) for factor, levels in _FEATURE_FACTORS.items()}
    space = Space(factors, _FEATURE_CONFLICTS, [(factor,) for factor in _FEATURES | _CONTEXTS], _BLUNT)
    rows = list(map(_row, cases))
    for strength in (3, 2):
        further = list(space.cover(rows, strength, lambda level: 0, 0, _is_filler))
        rows += further
        yield from (Case.of(**applicable(_axes(row))) for row in further)
