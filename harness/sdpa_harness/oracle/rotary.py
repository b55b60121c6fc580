"""Rotary embedding in float64, as ONNX specifies it."""

import torch
from torch import Tensor

from sdpa_cases.operands.values import rotation_tensors
from sdpa_cases.problem import Problem


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The result, and the root of the sum of each element's squared terms; 0 for features that are left alone.

    `x` is (batch, heads, tokens, features), and the others are (batch, tokens, pairs).
    """
    pairs, cos, sin = cos.shape[-1], cos.unsqueeze(1), sin.unsqueeze(1)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    rotated, size = x.clone(), torch.zeros_like(x)
    for ours, theirs, sign in ((first, second, -1), (second, first, 1)):
        kept, gained = x[..., ours] * cos, sign * x[..., theirs] * sin
        rotated[..., ours], size[..., ours] = kept + gained, kept.hypot(gained)
    return rotated, size


def rotated_operand(problem: Problem, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """Past keys were rotated when they were new."""
    cos, sin, positions = (each.to(x.device) for each in rotation_tensors(problem))
    past, new = x.tensor_split([problem.past if name == "k" else 0], dim=2)
    index = positions[:, : new.shape[2]]
    rotated, size = rotate(new, cos.double()[index], sin.double()[index], interleaved=problem.rotary == "interleaved")
    return torch.cat([past, rotated], dim=2), torch.cat([torch.zeros_like(past), size], dim=2)
