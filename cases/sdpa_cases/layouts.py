"""How a tensor lies in memory: its strides and offset within a buffer."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from sdpa_cases.errors import CaseError, require_choice
from sdpa_cases.problem import Problem, Shape


@dataclass(frozen=True, kw_only=True)
class Layouts:
    """A layout's name for each tensor."""

    q: str = "contiguous"
    k: str = "contiguous"
    v: str = "contiguous"
    mask: str = "contiguous"
    grad_out: str = "contiguous"

    def check(self, problem: Problem) -> None:
        for tensor in (field.name for field in fields(self)):
            layout = getattr(self, tensor)
            require_choice(f"{tensor} layout", layout, layout_names(tensor))
            if tensor not in problem.tensors and layout != "contiguous":
                raise CaseError(f"a {tensor} layout needs {'a mask' if tensor == 'mask' else 'grads'}")
            if layout == "expanded" and tensor != "mask" and not problem.repeats(tensor):
                raise CaseError(f"the {tensor} layout 'expanded' needs {tensor}_repeats: dims whose values are equal")


@dataclass(frozen=True)
class Placement:
    """A view of a buffer of `extent` elements. Tensors with the same `shared` name lie in one buffer."""

    shape: Shape
    strides: Shape
    extent: int
    offset: int = 0
    shared: str | None = None


def _dense(shape: Shape, order: Shape = (0, 1, 2, 3), allocated: Shape | None = None) -> Placement:
    """The leading corner of an `allocated` block whose dims lie in memory in `order`, outermost first."""
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = extent
        extent *= (allocated or shape)[dim]
    return Placement(shape, tuple(strides), extent)


def _padded(size: int) -> int:
    # A multiple of 8, which keeps rows aligned to 16 bytes so that fused kernels accept them.
    return size + 8 + -size % 8


def _every_second_element(shape: Shape) -> Placement:
    dense = _dense(shape)
    return Placement(shape, tuple(2 * stride for stride in dense.strides), 2 * dense.extent)


def _misaligned(shape: Shape) -> Placement:
    dense = _dense(shape)
    return replace(dense, offset=1, extent=dense.extent + 1)


_OWN_BUFFER: dict[str, Callable[[Shape], Placement]] = {
    "contiguous": _dense,
    "bshd": lambda shape: _dense(shape, order=(0, 2, 1, 3)),
    "sbhd": lambda shape: _dense(shape, order=(2, 0, 1, 3)),
    "cache": lambda shape: _dense(shape, allocated=(*shape[:2], _padded(shape[2]), shape[3])),
    "padded": lambda shape: _dense(shape, allocated=(*shape[:3], _padded(shape[3]))),
    "stride2": _every_second_element,
    "swapped": lambda shape: _dense(shape, order=(0, 1, 3, 2)),
    "misaligned": _misaligned,
}
_PACKED = {"packed_qkv": ("q", "k", "v"), "packed_kv": ("k", "v")}


def layout_names(tensor: str) -> tuple[str, ...]:
    return (*_OWN_BUFFER, *(name for name, members in _PACKED.items() if tensor in members), "expanded")


def place(problem: Problem, tensor: str, layout: str) -> Placement:
    if layout in _PACKED:
        return _packed(problem, tensor, layout)
    # A mask of lower rank is laid out as four dims, and then loses the leading ones.
    rank = len(problem.shape(tensor))
    leading = (1,) * (4 - rank)
    if layout == "expanded":
        shape = problem.score_shape if tensor == "mask" else problem.shape(tensor)
        placement = _expanded(shape, leading + problem.distinct_shape(tensor))
    else:
        placement = _OWN_BUFFER[layout](leading + problem.shape(tensor))
    return replace(placement, shape=placement.shape[-rank:], strides=placement.strides[-rank:])


def _expanded(shape: Shape, stored: Shape) -> Placement:
    dense = _dense(stored)
    strides = tuple(
        stride if kept == size else 0 for stride, kept, size in zip(dense.strides, stored, shape, strict=True)
    )
    return Placement(shape, strides, dense.extent)


def _packed(problem: Problem, tensor: str, layout: str) -> Placement:
    """A slice of a fused projection: each token's row holds all heads of one member after another."""
    shapes = {member: problem.shape(member) for member in _PACKED[layout]}
    widths = [heads * features for _, heads, _, features in shapes.values()]
    row = sum(widths)
    item = row * max(length for _, _, length, _ in shapes.values())
    shape = shapes[tensor]
    offset = sum(widths[: list(shapes).index(tensor)])
    return Placement(shape, (item, shape[3], row, 1), problem.batch * item, offset, shared=layout)
