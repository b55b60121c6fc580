"""Turns a layout into a tensor's shape, strides and offset in a buffer, without making a tensor.

A layout is a name such as `bshd`, or explicit strides such as `768x16x64x1`. Either may end in an offset, such as `+8`.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.axes import TENSORS
from sdpa_cases.errors import CaseError, TooLarge, require, unknown
from sdpa_cases.problem import MAX_HUGE_TENSOR_ELEMENTS, MAX_TENSOR_ELEMENTS, Problem, Shape

_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_STRIDES = rf"{_NUMBER}(?:x{_NUMBER})*(?:\.[a-z])?"  # Tensors with the same letter share one buffer.
_LAYOUT = re.compile(rf"(?P<base>[a-z][a-z0-9_]*|{_STRIDES})(?:\+(?P<offset>{_NUMBER}))?")


@dataclass(frozen=True)
class Placement:
    """A view of a buffer of `extent` elements. Tensors with the same `shared` name lie in one buffer."""

    shape: Shape
    strides: Shape
    extent: int
    offset: int = 0
    shared: str | None = None

    @classmethod
    def dense(cls, shape: Shape, order: Shape = (0, 1, 2, 3), allocated: Shape = (), step: int = 1) -> "Placement":
        """Returns a leading slice of a block of the shape `allocated`, whose dims lie in `order`, outermost first."""
        strides, extent = [0] * len(shape), step
        for dim in reversed(order):
            strides[dim] = extent
            extent *= max(1, (allocated or shape)[dim])
        return cls(shape, tuple(strides), extent)

    @classmethod
    def strided(cls, shape: Shape, strides: Shape) -> "Placement":
        return cls(shape, strides, 1 + sum(max(0, size - 1) * step for size, step in zip(shape, strides, strict=True)))

    @property
    def end(self) -> int:
        """The position after the view's last element. Gaps may follow it, up to the `extent`."""
        return self.offset + Placement.strided(self.shape, self.strides).extent

    def shifted(self, elements: int) -> "Placement":
        return replace(self, offset=self.offset + elements, extent=self.extent + elements) if elements else self

    def reshaped(self, shape: Shape) -> "Placement":
        """Returns the same view with leading dims of size 1 dropped, or with the first dim split in two."""
        if shape == self.shape:
            return self
        if len(shape) > len(self.shape):
            return replace(self, shape=shape, strides=(self.strides[0] * shape[1], *self.strides))
        return replace(self, shape=shape, strides=self.strides[-len(shape) :])

    def may_overlap(self, distinct: Shape) -> bool:
        """Returns whether elements with different values may share an address. `distinct` is 1 where values repeat."""
        last_address = 0
        for stride, size, distinct_size in sorted(zip(self.strides, self.shape, distinct, strict=True)):
            if size > 1 and (stride or distinct_size > 1):
                if stride <= last_address:
                    return 0 not in self.shape
                last_address += (size - 1) * stride
        return False

    def may_share_elements(self, other: "Placement") -> bool:
        """Returns whether two views of one buffer may have an element in common."""
        byte = np.zeros(1, np.uint8)  # Only addresses are compared, and nothing is read.
        ours, theirs = (
            np.lib.stride_tricks.as_strided(byte, (2, *each.shape), (each.offset, *each.strides))[1]
            for each in (self, other)
        )
        with contextlib.suppress(RuntimeError):  # NumPy raises this if it needs more than 10**5 steps.
            return bool(np.shares_memory(ours, theirs, 10**5))  # type: ignore[arg-type]
        return True


@dataclass(frozen=True, kw_only=True)
class Layouts:
    """A layout for each tensor."""

    q: str = "contiguous"
    k: str = "contiguous"
    v: str = "contiguous"
    mask: str = "contiguous"
    grad_out: str = "contiguous"

    def check(self, problem: Problem) -> None:
        """Raises CaseError if a layout does not fit the problem."""
        for tensor in TENSORS:
            layout, overlap = getattr(self, tensor), problem.overlap(tensor)
            if overlap:
                if overlap != needed_overlap(problem, tensor, overlap):
                    raise CaseError(f"{tensor}_overlap must be a layout in which elements overlap, not {overlap!r}")
                strides = place(problem, tensor, overlap).strides
                if any(strides["bhld".index(dim)] for dim in problem.repeats(tensor)):
                    raise CaseError(f"where {tensor} overlaps, {tensor}_repeats may name only dims of stride 0")
            if layout == "contiguous":
                continue
            base, _ = parse_layout(tensor, layout)
            require(problem.is_dense, problem.why_no_layouts)
            if tensor not in problem.tensors or (tensor, problem.mask_type) == ("mask", "causal_bias"):
                raise CaseError(f"a {tensor} layout needs {'a mask tensor' if tensor == 'mask' else 'grads'}")
            if base == "expanded" and tensor != "mask" and not problem.repeats(tensor):
                raise CaseError(f"the {tensor} layout 'expanded' needs {tensor}_repeats: dims whose values are equal")
            if needed_overlap(problem, tensor, layout) not in ("", overlap):
                raise CaseError(f"elements overlap in the {tensor} layout {layout!r}, so {tensor}_overlap must name it")
        sharing = {tensor: place(problem, tensor, layout) for tensor, layout in vars(self).items() if "." in layout}
        require(sharing.keys() <= set("qkv"), "only Q, K and V can share a buffer")
        for (one, ours), (other, theirs) in itertools.combinations(sharing.items(), 2):
            if ours.shared == theirs.shared and ours.may_share_elements(theirs):
                raise CaseError(f"{one} and {other} lie in one buffer, so they must have no element in common")


def _padded(size: int) -> int:
    # The result is a multiple of 8, which keeps rows aligned to 16 bytes so that fused kernels accept them.
    return size + 8 + -size % 8


def _overlapping(shape: Shape) -> Placement:
    """Returns sliding windows, as unfold makes them: each row starts in the middle of the one before."""
    step = shape[3] // 16 * 8 or max(1, shape[3] // 2)
    head = max(0, shape[2] - 1) * step + shape[3]
    return Placement.strided(shape, (shape[1] * head, head, step, 1))


def _unusual_size_1_strides(shape: Shape) -> Placement:
    """Returns a layout that counts as contiguous, but whose outer dims of size 1 have a larger tensor's strides."""
    dense = Placement.dense(shape)
    strides = [_padded(step) + 16 if size == 1 else step for size, step in zip(shape, dense.strides, strict=True)]
    return Placement.strided(shape, (*strides[:3], 1))


# `overlapping` is the only one of these layouts in which two elements share an address.
LAYOUTS: dict[str, Callable[[Shape], Placement]] = {
    "contiguous": Placement.dense,
    "bshd": lambda shape: Placement.dense(shape, order=(0, 2, 1, 3)),
    "sbhd": lambda shape: Placement.dense(shape, order=(2, 0, 1, 3)),
    "cache": lambda shape: Placement.dense(shape, allocated=(*shape[:2], _padded(shape[2]), shape[3])),
    "padded": lambda shape: Placement.dense(shape, allocated=(*shape[:3], _padded(shape[3]))),
    "stride2": lambda shape: Placement.dense(shape, step=2),
    "swapped": lambda shape: Placement.dense(shape, order=(0, 1, 3, 2)),
    "misaligned": lambda shape: Placement.dense(shape).shifted(1),
    "odd_rows": lambda shape: Placement.dense(shape, allocated=(*shape[:3], shape[3] + 1 + shape[3] % 2)),
    "alternate_rows": lambda shape: Placement.dense(shape, allocated=(*shape[:3], 2 * shape[3])),
    "overlapping": _overlapping,
    "stray": _unusual_size_1_strides,
}
_OFFSET_BYTES = {"aligned16": 16, "aligned64": 64}
_PACKED = {"packed_qkv": ("q", "k", "v"), "packed_kv": ("k", "v")}


@functools.cache
def layout_names(tensor: str) -> tuple[str, ...]:
    return (*LAYOUTS, *_OFFSET_BYTES, *(name for name, members in _PACKED.items() if tensor in members), "expanded")


def element_bytes(problem: Problem, tensor: str) -> int:
    return {"bool": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}[problem.dtype_of(tensor)]


def parse_layout(tensor: str, layout: object) -> tuple[str, int]:
    """Returns the layout's name or strides, and its offset in elements."""
    match = _LAYOUT.fullmatch(layout) if isinstance(layout, str) else None
    if not match or not (match["base"] in layout_names(tensor) or match["base"][0].isdigit()):
        more = ", or strides such as 768x16x64x1; add +8 for an offset of 8 elements"
        raise CaseError(unknown(f"{tensor} layout", layout, layout_names(tensor), more))
    return match["base"], int(match["offset"] or 0)


def needed_overlap(problem: Problem, tensor: str, layout: str) -> str:
    """Returns the layout without its offset if it may put different elements at one address, and otherwise ""."""
    if layout == "contiguous" or tensor not in problem.tensors:
        return ""
    base, offset = parse_layout(tensor, layout)
    if not (offset or base in ("overlapping", "expanded") or base[0].isdigit()):
        return ""
    placement = place(problem, tensor, layout)
    return base if placement.may_overlap(problem.distinct_shape(tensor)) else ""


def place(problem: Problem, tensor: str, layout: str) -> Placement:
    """Returns the tensor's shape, strides and offset in this layout, as they would be in a call of rank 4."""
    base, offset = parse_layout(tensor, layout)
    if base in _PACKED:
        return _packed_slice(problem, tensor, base, offset)
    if base[0].isdigit():
        numbers, dot, buffer = base.partition(".")
        shape, strides = problem.shape(tensor), tuple(map(int, numbers.split("x")))
        if len(strides) != len(shape):
            raise CaseError(f"the {tensor} layout {base!r} needs {len(shape)} strides, for the shape {shape}")
        placement = replace(Placement.strided(shape, strides), shared=f".{buffer}" if dot else None).shifted(offset)
        span = placement.extent
    else:
        placement, span = _from_name(problem, tensor, base).shifted(offset), offset
    limit = MAX_HUGE_TENSOR_ELEMENTS if problem.huge else 2 * MAX_TENSOR_ELEMENTS
    if span > limit:
        hint = "" if problem.huge else "; a larger case needs the axis huge"
        raise TooLarge(f"the {tensor} layout {layout!r} may span at most {limit:,} elements{hint}")
    return placement


def _from_name(problem: Problem, tensor: str, name: str) -> Placement:
    # A mask of lower rank is laid out as four dims, and then loses the leading ones.
    rank = len(problem.shape(tensor))
    leading = (1,) * (4 - rank)
    shape = leading + problem.shape(tensor)
    if name == "expanded":
        shape = problem.score_shape if tensor == "mask" else shape
        stored = Placement.dense(leading + problem.distinct_shape(tensor))
        strides = tuple(stored.strides[dim] if stored.shape[dim] == shape[dim] else 0 for dim in range(4))
        placement = Placement(shape, strides, stored.extent)
    elif name in _OFFSET_BYTES:
        placement = Placement.dense(shape).shifted(_OFFSET_BYTES[name] // element_bytes(problem, tensor))
    else:
        placement = LAYOUTS[name](shape)
    return placement.reshaped(placement.shape[-rank:])


def _packed_slice(problem: Problem, tensor: str, name: str, offset: int) -> Placement:
    """Returns a slice of a fused projection, in which a token's row holds all heads of Q, then K, then V."""
    if offset > MAX_TENSOR_ELEMENTS:
        raise TooLarge(f"the offset of the {tensor} layout {name!r} may be at most {MAX_TENSOR_ELEMENTS:,}")
    shapes = {member: problem.shape(member) for member in _PACKED[name]}
    widths = [heads * features for _, heads, _, features in shapes.values()]
    row = sum(widths)
    item = row * max(1, *(length for _, _, length, _ in shapes.values()))
    shape = shapes[tensor]
    start = sum(widths[: list(shapes).index(tensor)])
    shared = f"{name}+{offset}".removesuffix("+0")
    return Placement(shape, (item, shape[3], row, 1), max(1, problem.batch) * item, start, shared).shifted(offset)


def first_at_address(problem: Problem, tensor: str) -> NDArray[np.intp]:
    """Returns, for each element of `distinct_shape`, the flat index of the first element at the same address."""
    strides = place(problem, tensor, problem.overlap(tensor)).strides
    indices = np.indices(problem.distinct_shape(tensor), sparse=True)
    addresses = np.asarray(sum(index * stride for index, stride in zip(indices, strides, strict=True)))
    _, first, inverse = np.unique(addresses.ravel(), return_index=True, return_inverse=True)
    return np.asarray(first[inverse].reshape(addresses.shape))
