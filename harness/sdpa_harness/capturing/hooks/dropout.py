"""Hooks torch's random operators, so that a check can learn which weights dropout has kept.

MATH draws its mask with one of them, so the mask is simply read. A fused kernel has to be called again from the same
random state. Another thread's draws then wait, or they would repeat numbers and disturb the kernel's.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch

from sdpa_harness.capturing import dispatch, hooks

# torch's other random functions, such as rand and randint, call these.
_RANDOM_OPERATORS = (
    *("bernoulli_.float", "bernoulli_.Tensor", "native_dropout", "uniform_", "normal_", "exponential_", "cauchy_"),
    *("random_", "random_.from", "random_.to", "geometric_", "log_normal_", "multinomial", "poisson", "binomial"),
    *("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", "randperm.generator_out"),
    *("_standard_gamma", "_sample_dirichlet", "rrelu_with_noise", "rrelu_with_noise_"),
)


def install(stack: ExitStack) -> None:
    for name in _RANDOM_OPERATORS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        stack.enter_context(dispatch.hooking(op, functools.partial(_on_draw, name)))


def _on_draw(name: str, next_kernel: dispatch.Kernel, /, *args: Any, **kwargs: Any) -> Any:
    with hooks.shared_state.held():
        drawn = next_kernel(*args, **kwargs)
    if hooks.thread.dropout_masks is not None and name in ("bernoulli_.float", "native_dropout"):
        hooks.thread.dropout_masks.append(drawn[1] if name == "native_dropout" else drawn)
    return drawn
