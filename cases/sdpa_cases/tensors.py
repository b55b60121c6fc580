"""A case's tensors, laid out on a device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sdpa_cases.layouts import Placement
from sdpa_cases.problem import Problem
from sdpa_cases.values import values

MARGIN = 1024  # elements on each side of a buffer's contents; a power of two keeps the allocator's alignment

# How each invalid call is cut from a valid one.
_ONE_KEY_LESS = (..., slice(-1), slice(None))
_CUTS: dict[str, dict[str, Any]] = {
    "none": {},
    "long_v": {"k": _ONE_KEY_LESS},
    "short_v": {"v": _ONE_KEY_LESS},
    "no_kv_heads": {"k": (slice(None), slice(0))},
    "long_mask": {"k": _ONE_KEY_LESS, "v": _ONE_KEY_LESS},
    "short_mask": {"mask": (..., slice(-1))},
}


@dataclass(frozen=True)
class Inputs:
    """One call: `F.scaled_dot_product_attention(inputs.q, inputs.k, inputs.v, **inputs.options)`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict[str, Any]  # only those that differ from SDPA's defaults
    grad_out: torch.Tensor | None
    leaves: dict[str, torch.Tensor]  # what each gradient is taken of: dq, dk, dv, dmask
    buffers: dict[str, torch.Tensor]  # the memory behind the tensors, gaps and margins included


def build_inputs(problem: Problem, placements: Mapping[str, Placement], device: str | torch.device) -> Inputs:
    buffers: dict[str, torch.Tensor] = {}
    views = {}
    for tensor, placement in placements.items():
        content = values(problem)[tensor]
        name = placement.shared or tensor
        if name not in buffers:
            # A wrong stride reads NaN. A bool cannot hold that, so there it shows keys that should be hidden.
            poison = True if content.dtype == torch.bool else math.nan
            buffers[name] = torch.full((placement.extent + 2 * MARGIN,), poison, dtype=content.dtype, device=device)
        views[tensor] = _write_view(buffers[name], placement, content)
    leaves = {name: views[tensor] for name, tensor in problem.gradients.items()}
    if "dmask" in leaves:  # a learned bias is a leaf before it is expanded
        leaves["dmask"] = stored_once(views["mask"]).detach().requires_grad_()
        views["mask"] = leaves["dmask"].expand(views["mask"].shape) if 0 in views["mask"].stride() else leaves["dmask"]
    for leaf in leaves.values():
        leaf.requires_grad_()
    for tensor, index in _CUTS[problem.invalid].items():
        views[tensor] = views[tensor][index]
    options = call_options(problem, views.get("mask"))
    return Inputs(views["q"], views["k"], views["v"], options, views.get("grad_out"), leaves, buffers)


def stored_once(view: torch.Tensor) -> torch.Tensor:
    """The view with its stride-0 dims cut to 1, which can be written to."""
    return view[_first_of_repeats(view)]


def _first_of_repeats(view: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())


def call_options(problem: Problem, mask: torch.Tensor | None) -> dict[str, Any]:
    options = {
        "attn_mask": mask,
        "dropout_p": problem.dropout or None,
        "is_causal": problem.causal or None,
        "scale": problem.scale,
        "enable_gqa": problem.kv_heads != problem.heads or problem.invalid == "no_kv_heads" or None,
    }
    return {name: option for name, option in options.items() if option is not None}


def _write_view(buffer: torch.Tensor, placement: Placement, content: torch.Tensor) -> torch.Tensor:
    view = buffer.as_strided(placement.shape, placement.strides, MARGIN + placement.offset)
    stored_once(view).copy_(content[_first_of_repeats(view)])
    return view.detach()
