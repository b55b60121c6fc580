"""Defines the factors whose pairs and triples of values the suites cover, and generates the cases that cover them.

A factor is an axis (a parameter of a case), with sizes and scales put into classes. A row has one value of each factor.
Suites are generated and coverage is measured from these same tables, so the two cannot drift apart. What a kernel
supports is taken from torch's source here, and only guides generation. At run time, the installed torch is asked.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sdpa_cases.axes import AXIS_CHOICES, SIZES, TENSORS
from sdpa_cases.case import Case, applicable_axes
from sdpa_cases.generate import Rng
from sdpa_cases.generate.covering import ABSENT, FactorValue, Row, Space
from sdpa_cases.layouts import layout_names

Conflict = tuple[list[FactorValue], list[FactorValue]]
SupportedValues = dict[str, list[str]]  # For each factor, the values that a backend supports.

SAME = "same"  # This value makes q_len equal to kv_len, or v_dim equal to head_dim.
LENGTH_CLASSES = {  # The classes of lengths, by how much of its last tile a length fills.
    "1": (1,),
    "short": (4, 7, 8, 9, 15, 16, 17),
    "whole": (128, 256, 640, 1024),
    "half": (64, 192, 704),
    "one_over": (33, 97, 129, 257),
    "one_under": (63, 127, 255, 1023),
    "ragged": (62, 261, 300, 361, 364, 368, 441),
}
_SCALES = {"default": None, "1": 1.0, "positive": 0.05, "0": 0.0, "negative": -0.25}
_MIN_KEYS = 127  # K and V get at least this many rows if possible, as a stride fault may not affect the first tile.


def _layouts(tensor: str) -> tuple[str, ...]:
    if tensor == "mask":
        return (ABSENT, *layout_names(tensor))
    named = (name for name in layout_names(tensor) if name != "expanded")
    if tensor == "grad_out":
        return (ABSENT, *named, "expanded:bhld")
    return (*named, *(f"expanded:{dim}" for dim in "bhl"))


_LAYOUTS = {f"{tensor}_layout": _layouts(tensor) for tensor in TENSORS}
FACTORS: dict[str, tuple[str, ...]] = {
    "dtype": AXIS_CHOICES["dtype"],
    "batch": ("1", "2", "3"),
    "heads": ("1/1", "2/2", "3/3", "4/1", "4/2", "8/2", "12/2", "28/4", "32/2", "32/8"),
    "q_len": (SAME, *LENGTH_CLASSES),
    "kv_len": tuple(LENGTH_CLASSES),
    "head_dim": ("1", "4", "8", "16", "32", "40", "64", "96", "128", "256", "512"),
    "v_dim": (SAME, "less", "more"),
    "form": ("4-D", "3-D", "5-D", *AXIS_CHOICES["broadcast"][1:]),
    # With `constant`, rounding can explain any finite output, so such a case would not test its other factors.
    "values": tuple(kind for kind in AXIS_CHOICES["values"] if kind != "constant"),
    "scale": tuple(_SCALES),
    "mask": ("causal", *AXIS_CHOICES["mask"]),
    "mask_type": (ABSENT, "bool", "additive", "fp32"),
    "mask_shape": (ABSENT, "qk", "hqk", "b11k", "b1qk", "1hqk", "bhqk", "b1q1"),
    "mask_fill": (ABSENT, *AXIS_CHOICES["mask_fill"]),
    "dropout": ("off", "on"),
    "grads": ("none", "qkv", "q", "k", "v", "qkvm", "m"),
    "autograd": (ABSENT, *AXIS_CHOICES["autograd"]),
    **_LAYOUTS,
}
_INTERACTING = (_LAYOUTS, ("mask", "mask_type", "mask_shape"), ("kv_len",), ("dtype",), ("values",), ("grads",))


# From a case to its row, and back


def tail(length: int) -> str:
    """Returns the class in LENGTH_CLASSES to which a length belongs."""
    if length <= 32:
        return str(length) if length <= 1 else "short"
    if length % 64 == 0:
        return "half" if length % 128 else "whole"
    return {1: "one_over", 31: "one_under"}.get(length % 32, "ragged")


def row_of(case: Case) -> Row:
    problem = case.problem
    masked = problem.mask != "none"
    other_v_dim = "less" if problem.v_dim < problem.head_dim else "more"
    return {
        "dtype": problem.dtype,
        "batch": str(problem.batch),
        "heads": f"{problem.heads}/{problem.kv_heads}",
        "q_len": SAME if problem.q_len == problem.kv_len else tail(problem.q_len),
        "kv_len": tail(problem.kv_len),
        "head_dim": str(problem.head_dim),
        "v_dim": SAME if problem.v_dim == problem.head_dim else other_v_dim,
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
        **{f"{tensor}_layout": _layout_class(case, tensor) for tensor in TENSORS},
    }


def rows_of(cases: Iterable[Case]) -> list[Row]:
    """Returns a row for each case that reaches a kernel."""
    return [row_of(case) for case in cases if case.problem.invalid == "none" and not case.problem.is_empty]


def _scale_class(scale: float | None) -> str:
    if scale is None or scale in (0, 1):
        return "default" if scale is None else f"{scale:g}"
    return "positive" if scale > 0 else "negative"


def _layout_class(case: Case, tensor: str) -> str:
    layout: str = getattr(case.layouts, tensor)
    if tensor not in case.problem.tensors:
        return ABSENT
    if layout[0].isdigit() or "+" in layout:
        return "stated"
    return f"{layout}:{case.problem.repeats(tensor)}" if layout == "expanded" and tensor != "mask" else layout


def _case_of(row: Row, rng: Rng, max_scores: int) -> Case:
    """Returns a case for the row, with lengths that stay within `max_scores`, or else the shortest ones."""
    heads, kv_heads = map(int, row["heads"].split("/"))
    batch, head_dim = int(row["batch"]), int(row["head_dim"])
    scores_per_head = max_scores // (batch * heads * max(1, head_dim // 32))
    keys = [length for length in LENGTH_CLASSES[row["kv_len"]] if length >= _MIN_KEYS] or LENGTH_CLASSES[row["kv_len"]]
    lengths = [
        (q, kv) for kv in keys for q in LENGTH_CLASSES.get(row["q_len"], [kv]) if q != kv or row["q_len"] == SAME
    ]
    affordable = [(q, kv) for q, kv in lengths if max(q, 16) * max(kv, 16) <= scores_per_head]
    q_len, kv_len = rng.pick(affordable or [min(lengths, key=math.prod)])
    v_dims = {SAME: head_dim, "less": head_dim // 16 * 8 or head_dim // 2, "more": min(2 * head_dim, head_dim + 32)}
    axes: dict[str, Any] = {
        **{axis: row[axis] for axis in ("dtype", "values", "mask_type", "mask_shape", "mask_fill", "autograd")},
        **dict(zip(SIZES, (batch, heads, kv_heads, q_len, kv_len, head_dim, v_dims[row["v_dim"]]), strict=True)),
        "window": 10 if row["mask"] == "window" else 0,
        "scale": _SCALES[row["scale"]],
        "dropout": 0.25 if row["dropout"] == "on" else 0.0,
        "grads": row["grads"].removeprefix("none"),
    }
    axes |= {"rank": int(row["form"][0])} if row["form"].endswith("-D") else {"broadcast": row["form"]}
    axes |= {"causal": True} if row["mask"] == "causal" else {"mask": row["mask"]}
    for tensor in TENSORS:
        axes[f"{tensor}_layout"], _, repeats = row[f"{tensor}_layout"].partition(":")
        if repeats:
            axes[f"{tensor}_repeats"] = repeats
    return Case.of(**{axis: value for axis, value in axes.items() if value != ABSENT})


# Which values go together, and which each kernel supports


def _is(factor: str, *values: str) -> list[FactorValue]:
    return [(factor, value) for value in values]


def _is_not(factor: str, *values: str) -> list[FactorValue]:
    return [(factor, value) for value in FACTORS[factor] if value not in values]


def _layout_is(tensors: str, *values: str) -> list[FactorValue]:
    return [each for tensor in tensors.split() for each in _is(f"{tensor}_layout", *values)]


def _absent_with(factor: str, values: tuple[str, ...], *dependents: str) -> Iterator[Conflict]:
    """Yields the conflicts that make the dependent factors absent exactly when this one has one of these values."""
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
    # In these combinations one of the values would change nothing.
    (_is("batch", "1"), _layout_is("q k v", "expanded:b") + _is("form", "kv_batch", "kv_both", "q_batch")),
    (_is_not("batch", "1"), _layout_is("q k v grad_out", "stray")),
    (_is("heads", "1/1"), _layout_is("q", "expanded:h")),
    (_is("heads", "1/1", "4/1"), _layout_is("k v", "expanded:h")),
]

# These values hide other faults. Near ties among huge scores widen the budget (the error that rounding can explain).
# With one key or a scale of 0, the output does not depend on Q and K.
HIDING_VALUES = _is("values", "overflow", "negative_overflow") + _is("kv_len", "1") + _is("scale", "0")
# A row has these values only where they add coverage, since they can hide faults too, or are slow or unusual.
_AVOIDED_VALUES = [
    *_is("q_len", "1"),
    *_is("kv_len", "1"),
    *_is_not("heads", "2/2", "3/3", "4/2"),
    *_is_not("head_dim", "16", "32", "64"),
    *_is_not("v_dim", SAME),
    *_is_not("form", "4-D"),
    *_is_not("values", "normal"),
    *_is_not("scale", "default"),
    *_is_not("mask_fill", ABSENT, "-inf"),
    *_is_not("dropout", "off"),
    *_is_not("autograd", ABSENT, "plain"),
]

_UNFUSED = _is_not("form", "4-D") + _layout_is("q k v", *_LAST_STRIDE_NOT_1)
_NOT_ON_GPU = _UNFUSED + _is("dtype", "fp64") + _layout_is("mask", *_LAST_STRIDE_NOT_1)
_NOT_HALF_ON_GPU = _NOT_ON_GPU + _is("dtype", "fp32")
_ALIGNED_ROWS: list[Conflict] = [
    (_is("head_dim", "8"), _is("v_dim", "less")),
    (_is("mask_shape", "b1q1"), _is("mask_layout", "expanded")),
]

# Each kernel declines some values outright, and some in combination. The most restrictive kernels come first.
_DECLINED: dict[str, tuple[list[FactorValue], list[Conflict]]] = {
    "flash": (
        _NOT_HALF_ON_GPU + _is("head_dim", "512") + _is_not("v_dim", SAME) + _is_not("mask", *_UNMASKED),
        [(_is("mask", "causal"), _is_not("q_len", SAME))],
    ),
    "cudnn": (
        _NOT_HALF_ON_GPU
        + _MASK_GRADIENT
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
KERNELS = tuple(_DECLINED)
_MISALIGNED = _layout_is(" ".join(TENSORS), "misaligned", "odd_rows")


@functools.cache
def kernel_space(kernel: str, *, misaligned: bool = False) -> Space:
    """Returns the rows that one of torch's kernels supports."""
    declined, conflicts = _DECLINED[kernel]
    return _space_without(FACTORS, declined if misaligned else declined + _MISALIGNED, conflicts)


def space_within(supported: SupportedValues) -> Space:
    """Returns the rows of a kernel that supports only these values. V's head dim must be one of its head dims too."""
    sizes = sorted(supported["head_dim"], key=int)
    ends = [(_is("head_dim", sizes[0]), _is("v_dim", "less")), (_is("head_dim", sizes[-1]), _is("v_dim", "more"))]
    return _space_without(supported, _MISALIGNED, [] if set(sizes) == set(FACTORS["head_dim"]) else ends)


def _space_without(factors: Mapping[str, Sequence[str]], left_out: list[FactorValue], more: list[Conflict]) -> Space:
    kept = {name: [each for each in values if (name, each) not in left_out] for name, values in factors.items()}
    return Space(kept, _CONFLICTS + more, _INTERACTING, HIDING_VALUES, _AVOIDED_VALUES, _cost)


# The covering arrays


class CoveringArray(NamedTuple):
    strength: int  # 2 covers all pairs, and 3 covers all triples.
    max_cost: int  # The costs of a row's values may add up to this.
    max_scores: int
    misaligned: bool = False

    def missing_cases(self, cases: Iterable[Case], spaces: Iterable[Space] = ()) -> list[Case]:
        """Returns new cases for the pairs or triples that `cases` leave uncovered, by default for torch's kernels."""
        rows = rows_of(cases)
        count, rng = len(rows), Rng(self.strength)
        for space in spaces or (kernel_space(kernel, misaligned=self.misaligned) for kernel in KERNELS):
            rows += list(space.cover(rows, self.strength, self.max_cost))
        return [_case_of(row, rng, self.max_scores) for row in rows[count:]]


PAIRS = CoveringArray(strength=2, max_cost=6, max_scores=50_000)
TRIPLES = CoveringArray(strength=3, max_cost=5, max_scores=40_000)
MISALIGNED_PAIRS = CoveringArray(strength=2, max_cost=6, max_scores=50_000, misaligned=True)


def _cost(factor_value: FactorValue) -> int:
    """Returns roughly how many times a value doubles the work of a check."""
    match factor_value:
        case "batch" | "heads", value:
            return (int(value.partition("/")[0]) - 1).bit_length()
        case "head_dim", value:
            return (int(value) // 64).bit_length()
        case "q_len", value:
            return {"1": 0, "short": 0, "whole": 3, SAME: 3}.get(value, 2)
        case "dropout", "on":
            return 2
    return 0


# The suite `features` has factors of its own. Each of their values sets some axes.
_AxesOfValues = dict[str, dict[str, dict[str, Any]]]
_FEATURES: _AxesOfValues = {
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
_CONTEXTS: _AxesOfValues = {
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
_OTHERS: _AxesOfValues = {
    "dtype": {name: {"dtype": name} for name in ("fp16", "bf16", "fp32")},
    "head_dim": {str(size): {"head_dim": size} for size in (32, 64, 128)},
    "batch": {str(size): {"batch": size} for size in (1, 2)},
    "values": {name: {"values": name} for name in ("normal", "large", "negative", "count", "offset")},
    "scale": {"default": {}, "given": {"scale": 0.2}},
    "layout": {"contiguous": {}, "bshd": {"q_layout": "bshd", "k_layout": "bshd", "v_layout": "packed_qkv"}},
}
_FEATURE_FACTORS = _FEATURES | _CONTEXTS | _OTHERS


def missing_feature_cases(cases: Sequence[Case]) -> Iterator[Case]:
    """Yields new cases for the triples of features and contexts, and then the pairs, that `cases` leave uncovered."""
    space = Space(
        {factor: list(values) for factor, values in _FEATURE_FACTORS.items()},
        conflicts=[(_is("sinks", "off"), _is("grads", "qkvs"))],
        interacting=[(factor,) for factor in _FEATURES | _CONTEXTS],
        # A softcap has no effect on scores of 0, and scores far below 0 give a sink all of the weight.
        hiding=_is("values", "count", "negative"),
        avoided=_is_not("values", "normal") + _is("batch", "2"),
    )
    rows = [_feature_row(case.axes()) for case in cases]
    for strength in (3, 2):
        rows += list(space.cover(rows, strength))
    for row in rows[len(cases) :]:
        axes = {axis: value for factor, name in row.items() for axis, value in _FEATURE_FACTORS[factor][name].items()}
        yield Case.of(**applicable_axes(axes))


def _feature_row(axes: dict[str, Any]) -> Row:
    """Returns the last value of each factor that the axes agree with, which is the most specific."""
    return {
        factor: name
        for factor, values in _FEATURE_FACTORS.items()
        for name, wanted in values.items()
        if wanted.items() <= axes.items()
    }
