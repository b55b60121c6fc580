"""Allocates a case's tensors on a device, in their layouts, and assembles the arguments of the call.

Every tensor is a view of a larger buffer whose gaps and margins hold NaN, so that a read outside the view shows.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sdpa_cases import features
from sdpa_cases.layouts import Placement
from sdpa_cases.problem import Problem
from sdpa_cases.values import RowTable, torch_dtype, values_on

Device = str | torch.device

MARGIN = 1024  # This many elements pad each side of a buffer. A power of two keeps the allocator's alignment.


# Reproduction scripts copy the next three functions, so they use only torch, MARGIN and their own imports.
def poisoned_buffer(extent: int, dtype: torch.dtype, device: str | torch.device) -> torch.Tensor:
    """Returns a buffer full of NaN. A bool buffer is full of True, which shows keys that should be hidden."""
    size = extent + -extent % 8 + 2 * MARGIN  # A multiple of 8 elements can be compared as int64.
    return torch.full((size,), True if dtype == torch.bool else torch.nan, dtype=dtype, device=device)


def fenced_buffer(extent: int, dtype: torch.dtype, device: str | torch.device) -> torch.Tensor:
    """Returns a buffer after which mapped memory ends, at a multiple of 16 bytes. On a GPU, use compute-sanitizer."""
    import ctypes
    import mmap

    size = MARGIN + extent + -extent % (16 // dtype.itemsize)
    if torch.device(device).type == "cpu":
        start, fence = -size * dtype.itemsize % mmap.PAGESIZE, 2**26
        memory = mmap.mmap(-1, start + size * dtype.itemsize + fence, flags=mmap.MAP_PRIVATE)
        buffer = torch.frombuffer(memory, dtype=dtype, count=size, offset=start)
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(buffer.data_ptr() + buffer.nbytes), ctypes.c_size_t(fence), 0):
            raise MemoryError("cannot protect the pages after a buffer")
    else:
        buffer = torch.empty(size, dtype=dtype, device=device)
    return buffer.fill_(True if dtype == torch.bool else torch.nan)


def uninitialized_buffer(extent: int, dtype: torch.dtype, device: str | torch.device) -> torch.Tensor:
    """Returns a buffer whose unused pages take no CPU memory. torch.empty would fill them in deterministic mode."""
    storage = torch.UntypedStorage((extent + -extent % 8 + 2 * MARGIN) * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


# Each invalid call is made by slicing these tensors of a valid call.
_INVALID_SLICES: dict[str, dict[str, Callable[..., Any]]] = {
    "long_v": {"k": lambda tensor: tensor[..., :-1, :]},
    "short_v": {"v": lambda tensor: tensor[..., :-1, :]},
    "no_kv_heads": {"k": lambda tensor: tensor[:, :0]},
    "long_mask": dict.fromkeys("kv", lambda tensor: tensor[..., :-1, :]),
    "short_mask": {"mask": lambda tensor: tensor[..., :-1]},
}


@dataclass(frozen=True)
class Inputs:
    """One call: `F.scaled_dot_product_attention(inputs.q, inputs.k, inputs.v, **inputs.options)`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict[str, Any]  # Only the options that differ from SDPA's defaults.
    grad_out: torch.Tensor | None
    leaves: dict[str, torch.Tensor]  # The autograd leaves for dq, dk, dv, dmask and dsinks.
    buffers: dict[str, torch.Tensor]  # The memory behind the tensors, gaps and margins included.
    views: dict[str, torch.Tensor]  # The same tensors at rank 4, detached from autograd.
    per_head: dict[str, torch.Tensor] = field(default_factory=dict)  # `alibi_slopes` and `sinks`.

    def for_inference(self) -> "Inputs":
        """Returns the same memory, with nothing that needs a gradient."""

        def detached(given: dict[str, Any]) -> dict[str, Any]:  # A CausalBias is a subclass, and stays as it is.
            return {name: each.detach() if type(each) is torch.Tensor else each for name, each in given.items()}

        tensors = detached({"q": self.q, "k": self.k, "v": self.v, "grad_out": None})
        return replace(self, **tensors, options=detached(self.options), per_head=detached(self.per_head), leaves={})


def new_buffer(problem: Problem, views: Collection[Placement], dtype: torch.dtype, device: Device) -> torch.Tensor:
    if problem.fenced:  # A view's `end` follows its last element, and its `extent` includes the gaps after that.
        return fenced_buffer(max(each.end for each in views), dtype, device)
    return poisoned_buffer(max(each.extent for each in views), dtype, device)


def copy_of(buffer: torch.Tensor, problem: Problem) -> torch.Tensor:
    if problem.fenced:  # A view's `end` follows its last element, and its `extent` includes the gaps after that.
        return fenced_buffer(len(buffer) - MARGIN, buffer.dtype, buffer.device).copy_(buffer)
    return buffer.clone()


def filled_buffers(problem: Problem, placements: Mapping[str, Placement], device: Device) -> dict[str, torch.Tensor]:
    buffers: dict[str, torch.Tensor] = {}
    for tensor, placement in placements.items():
        name = placement.shared or tensor
        if name not in buffers:
            views = [each for other, each in placements.items() if (each.shared or other) == name]
            buffers[name] = new_buffer(problem, views, torch_dtype(problem.dtype_of(tensor)), device)
        write(problem, tensor, _view(buffers[name], placement))
    for name, numbers in features.per_head(problem).items():
        buffers[name] = new_buffer(problem, [Placement.strided((problem.heads,), (1,))], torch.float32, device)
        buffers[name][MARGIN : MARGIN + problem.heads].copy_(torch.tensor(numbers))
    return buffers


def inputs_from_buffers(
    buffers: dict[str, torch.Tensor], problem: Problem, placements: Mapping[str, Placement]
) -> Inputs:
    """Returns the call on these buffers, which `filled_buffers` made."""
    views, passed = {}, {}
    for tensor, placement in placements.items():
        buffer = buffers[placement.shared or tensor]
        views[tensor] = _view(buffer, placement)
        passed[tensor] = _view(buffer, placement.reshaped(problem.at_rank(placement.shape)))
    per_head = {name: buffers[name][MARGIN : MARGIN + problem.heads].detach() for name in features.per_head(problem)}
    leaves = {name: (passed | per_head)[tensor] for name, tensor in problem.gradients.items()}
    if "dmask" in leaves and placements["mask"].shape != problem.shape("mask"):
        # A learned bias is a leaf before it is expanded.
        own_shape = problem.at_rank(problem.shape("mask"))
        leaves["dmask"] = passed["mask"][tuple(map(slice, own_shape))].detach().requires_grad_()
        passed["mask"] = leaves["dmask"].expand(passed["mask"].shape)
    for leaf in leaves.values():
        leaf.requires_grad_()
    for tensor, cut in _INVALID_SLICES.get(problem.invalid, {}).items():
        passed[tensor] = cut(passed[tensor])
    if problem.mask_type == "causal_bias":
        from torch.nn.attention import bias  # This imports Dynamo, which takes seconds.

        make = bias.causal_lower_right if problem.mask == "lower_right" else bias.causal_upper_left
        passed["mask"] = make(problem.q_len, problem.kv_len)
    options = call_options(problem, passed.get("mask"))
    q, k, v = (passed[name] for name in "qkv")
    return Inputs(q, k, v, options, passed.get("grad_out"), leaves, buffers, views, per_head)


def without_expanded_dims(view: torch.Tensor) -> torch.Tensor:
    """Returns the view with its stride-0 dims cut to size 1, so that it can be written to."""
    if 0 not in view.stride():
        return view
    return view[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())]


def call_options(problem: Problem, mask: object) -> dict[str, Any]:
    """Returns the keyword arguments of SDPA that differ from their defaults."""
    options = {} if mask is None else {"attn_mask": mask}
    if problem.dropout:
        options["dropout_p"] = problem.dropout
    if problem.is_causal or problem.invalid == "causal_mask":
        options["is_causal"] = True
    if problem.scale is not None:
        options["scale"] = problem.scale
    if problem.kv_heads != problem.heads or problem.invalid == "no_kv_heads":
        options["enable_gqa"] = True
    return options


def _view(buffer: torch.Tensor, placement: Placement) -> torch.Tensor:
    return buffer.as_strided(placement.shape, placement.strides, MARGIN + placement.offset).detach()


def write(problem: Problem, tensor: str, view: torch.Tensor) -> None:
    view = without_expanded_dims(view)
    if problem.huge:
        RowTable(problem, tensor, view.device).fill(view)
    else:
        view.copy_(values_on(problem, view.device)[tensor][tuple(map(slice, view.shape))])
