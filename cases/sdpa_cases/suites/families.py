"""Generates families of cases that each vary one thing. Keyword arguments fix the other axes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sdpa_cases.case import Case, axis_choices

Axes = dict[str, Any]


def _qkv(q: str, k: str, v: str) -> Axes:
    return {"q_layout": q, "k_layout": k, "v_layout": v}


MODERNBERT = _qkv("bshd", "bshd", "packed_qkv")
MODEL_LAYOUTS = (
    _qkv("contiguous", "contiguous", "contiguous"),
    _qkv("bshd", "bshd", "bshd"),
    _qkv("sbhd", "sbhd", "sbhd"),
    _qkv("packed_qkv", "packed_qkv", "packed_qkv"),
    _qkv("bshd", "packed_kv", "packed_kv"),
    _qkv("bshd", "cache", "cache"),
    MODERNBERT,
)
GROUPS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)  # So many query heads share a KV head.
# These end early, midway and late in a split of 128, 256 or 512 keys, and at its edge.
DECODE_LENGTHS = (13, 120, 200, 250, 256, 257, 505, 1030)
STRIDED_LAYOUTS = ("bshd", "sbhd", "cache", "padded", "stride2", "swapped")
HARD_VALUES = tuple(kind for kind in axis_choices("values") if kind not in ("normal", "constant"))
MASK_SHAPES = tuple(
    "".join(letters)
    for rank in (2, 3, 4)
    for letters in itertools.product(*((letter, "1") for letter in "bhqk"[-rank:]))
)


def model_layouts(**axes: Any) -> Iterator[Case]:
    """Yields Q, K and V in the layouts that real models produce."""
    for layouts in MODEL_LAYOUTS:
        yield Case.of(**axes, **layouts)


def one_strided_tensor(**axes: Any) -> Iterator[Case]:
    """Yields each tensor in each layout with the others contiguous, which shows a stride of the wrong tensor."""
    for tensor in Case.of(**axes).problem.tensors:
        for layout in STRIDED_LAYOUTS:
            yield Case.of(**axes, **{f"{tensor}_layout": layout})


def one_misaligned_tensor(**axes: Any) -> Iterator[Case]:
    for tensor in Case.of(**axes).problem.tensors:
        yield Case.of(**axes, **{f"{tensor}_layout": "misaligned"})


def broadcasts(**axes: Any) -> Iterator[Case]:
    """Yields stride-0 views: K and V shared by heads or batch, a repeated Q or V, and the grad_out of a sum."""
    for dims in ("h", "b"):
        yield Case.of(**axes, k_repeats=dims, v_repeats=dims, k_layout="expanded", v_layout="expanded")
    yield Case.of(**axes, q_repeats="b", q_layout="expanded")
    yield Case.of(**axes, v_repeats="l", v_layout="expanded")
    if axes.get("grads"):
        yield Case.of(**axes, grad_out_repeats="bhld", grad_out_layout="expanded")


def mask_broadcasts(**axes: Any) -> Iterator[Case]:
    """Yields every mask shape of rank 2 to 4, with dims of size 1 and as an expanded view."""
    for shape in MASK_SHAPES:
        yield Case.of(**axes, mask_shape=shape)
        if "1" in shape:
            yield Case.of(**axes, mask_shape=shape, mask_layout="expanded")


def model_masks(**axes: Any) -> Iterator[Case]:
    """Yields the mask patterns that models build, in the shapes that they use."""
    yield Case.of(**axes, mask="padding", mask_shape="b11k")
    yield Case.of(**axes, mask="padding", mask_shape="bh1k")
    yield Case.of(**axes, mask="left_padding", mask_shape="b1qk")
    yield Case.of(**axes, mask="window", window=5, mask_shape="11qk")
    yield Case.of(**axes, mask="lower", mask_shape="qk")
    yield Case.of(**axes, mask="dead_rows", mask_shape="b1qk")


def hard_values(**axes: Any) -> Iterator[Case]:
    """Yields each kind of values that the dtype can hold, and that has one right answer."""
    for values in HARD_VALUES:
        if (values, axes["dtype"]) != ("wide", "fp16"):
            yield Case.of(**axes, values=values)


def after_a_similar_call(*, q_len: int, **axes: Any) -> Iterator[Case]:
    """Yields calls that each follow one of equal shape but other strides, scale, dtype or flags.

    Each has a length of its own, from `q_len` up, so that the earlier call is the first that a plan cache sees.
    """
    other_dtype = "bf16" if axes["dtype"] == "fp16" else "fp16"
    changes: list[Axes] = [_qkv("bshd", "cache", "packed_kv"), {"scale": 0.5}, {"dtype": other_dtype}, {"causal": True}]
    for length, change in enumerate(changes, q_len):
        yield Case.of(**{**axes, **change}, q_len=length, after=Case.of(**axes, q_len=length))


def invalid_calls(**axes: Any) -> Iterator[Case]:
    for invalid in axis_choices("invalid")[1:]:
        yield Case.of(**axes, invalid=invalid, mask="holes" if invalid.endswith("mask") else "none")


def also_without_gradients(cases: Iterable[Case]) -> Iterator[Case]:
    """Yields each case with and without gradients, since kernels take another path for inference, or have no other."""
    for case in cases:
        yield case
        yield Case.of(**{**case.axes(), "grads": "", "grad_out_repeats": "", "grad_out_layout": "contiguous"})
