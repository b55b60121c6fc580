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


@dataclass(frozen=True)
class Inputs:
    """One call: `F.scaled_dot_product_attention(inputs.q, inputs.k, inputs.v, **inputs.options)`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict[str, Any]  # only those that differ from SDPA's defaults
    grad_out: torch.Tensor | None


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
    for tensor in problem.grads:
        views[tensor].requires_grad_()
    return Inputs(views["q"], views["k"], views["v"], call_options(problem, views.get("mask")), views.get("grad_out"))


def call_options(problem: Problem, mask: torch.Tensor | None) -> dict[str, Any]:
    options = {
        "attn_mask": mask,
        "is_causal": problem.causal or None,
        "scale": problem.scale,
        "enable_gqa": problem.kv_heads != problem.heads or None,
    }
    return {name: option for name, option in options.items() if option is not None}


def _write_view(buffer: torch.Tensor, placement: Placement, content: torch.Tensor) -> torch.Tensor:
    view = buffer.as_strided(placement.shape, placement.strides, MARGIN + placement.offset)
    stored_once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in placement.strides)
    view[stored_once].copy_(content[stored_once])
    return view.detach()
