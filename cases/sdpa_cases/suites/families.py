"""The building blocks of the suites: families of cases that vary one thing, and functions that combine them.

An axis is a parameter of a case, such as `dtype` or `v_layout`. sdpa_cases.layouts and .masks define the names below.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sdpa_cases.case import Case, axis_choices, grid

Axes = dict[str, Any]


def merged(parts: Iterable[Axes]) -> Axes:
    return {axis: value for part in parts for axis, value in part.items()}


def crossed(*choices: Sequence[Axes], **fixed: Any) -> Iterator[Case]:
    """Yields the `grid` of each combination of one entry from each list. Entries override `fixed` and earlier ones."""
    for parts in itertools.product(*choices):
        yield from grid(**merged((fixed, *parts)))


def qkv_layouts(q: str, k: str, v: str) -> Axes:
    return {"q_layout": q, "k_layout": k, "v_layout": v}


GROUPS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)  # This many query heads share a KV head.
# Decode kernels split the keys into parts of 128, 256 or 512. These lengths end early, midway, late and at the edge.
DECODE_LENGTHS = (13, 120, 200, 250, 256, 257, 505, 1030)
GPU_DTYPES = ("fp16", "bf16", "fp32")
STRIDED_LAYOUTS = ("bshd", "sbhd", "cache", "padded", "stride2", "swapped")
BSHD = qkv_layouts("bshd", "bshd", "bshd")
MODERNBERT = qkv_layouts("bshd", "bshd", "packed_qkv")
MODEL_LAYOUTS = [
    *(qkv_layouts(layout, layout, layout) for layout in ("contiguous", "bshd", "sbhd", "packed_qkv")),
    *(qkv_layouts("bshd", layout, layout) for layout in ("packed_kv", "cache")),
    MODERNBERT,
]
# These are views of stride 0: K and V shared by heads or batch, a repeated Q or V, and the grad_out of a sum.
BROADCASTS: list[Axes] = [
    *({"k_repeats": dim, "v_repeats": dim, "k_layout": "expanded", "v_layout": "expanded"} for dim in "hb"),
    {"q_repeats": "b", "q_layout": "expanded"},
    {"v_repeats": "l", "v_layout": "expanded"},
    {"grad_out_repeats": "bhld", "grad_out_layout": "expanded"},
]
MASK_SHAPES = tuple(
    "".join(letters) for rank in (2, 3, 4) for letters in itertools.product(*("b1", "h1", "q1", "k1")[-rank:])
)
# Each mask shape is passed both with its dims of size 1 and as an expanded view.
MASK_BROADCASTS: list[Axes] = [
    {"mask_shape": shape, "mask_layout": ["contiguous", "expanded"] if "1" in shape else "contiguous"}
    for shape in MASK_SHAPES
]
MODEL_MASKS: list[Axes] = [
    {"mask": "padding", "mask_shape": ["b11k", "bh1k"]},
    {"mask": "left_padding", "mask_shape": "b1qk"},
    {"mask": "window", "window": 5, "mask_shape": "11qk"},
    {"mask": "lower", "mask_shape": "qk"},
    {"mask": "dead_rows", "mask_shape": "b1qk"},
]
ADDITIVE_HOLES: Axes = {"mask": "holes", "mask_type": "additive"}


def each_tensor_in(layouts: Sequence[str], **axes: Any) -> Iterator[Case]:
    """Yields each tensor in each layout with the others contiguous, to catch use of the wrong tensor's stride."""
    return crossed([{f"{tensor}_layout": layouts} for tensor in Case.of(**axes).problem.tensors], **axes)


def extreme_values(dtype: str, **axes: Any) -> list[Case]:
    """Returns a case for each extreme kind of values that the dtype can hold, but not the ill-conditioned one."""
    left_out = ("normal", "constant", "wide") if dtype == "fp16" else ("normal", "constant")
    return grid(dtype=dtype, values=[kind for kind in axis_choices("values") if kind not in left_out], **axes)


def after_a_similar_call(*, q_len: int, **axes: Any) -> Iterator[Case]:
    """Yields calls that each follow one of equal shape but other strides, scale, dtype or flags.

    Each has a length of its own, from `q_len` up, so that the earlier call is the first that a plan cache sees.
    """
    strides, other_dtype = qkv_layouts("bshd", "cache", "packed_kv"), "bf16" if axes["dtype"] == "fp16" else "fp16"
    changes: list[Axes] = [strides, {"scale": 0.5}, {"dtype": other_dtype}, {"causal": True}]
    for length, change in enumerate(changes, q_len):
        yield Case.of(**axes | change, q_len=length, after=Case.of(**axes, q_len=length))
