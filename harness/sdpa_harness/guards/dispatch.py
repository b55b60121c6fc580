"""Defines the guards that keep a call away from a kernel."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.guards.calls import Attention, by_name, mask_with_data

Function = TypeVar("Function", bound=Callable[..., Any])

# torch's switches belong to the process, so two threads could restore each other's setting.
_SWITCHING = threading.RLock()


def _constant_when_compiled(function: Function) -> Function:
    """Do what torch.compiler.assume_constant_result does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_when_compiled
def is_enabled(switch: str) -> bool:
    return bool(getattr(torch._C, f"_get_{switch}_sdp_enabled")())  # `overrideable` has no public getter.


_SWITCHES = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "mem_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
if hasattr(SDPBackend, "OVERRIDEABLE"):  # This is XPU's own kernel, which older releases lack.
    _SWITCHES["overrideable"] = SDPBackend.OVERRIDEABLE


def _avoiding(switch: str, attention: Attention, *, on_cpu: bool = False) -> Attention:
    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def call() -> Tensor:
            others = [flag for name, flag in _SWITCHES.items() if name != switch and is_enabled(name)]
            with sdpa_kernel([*others, SDPBackend.MATH]):
                return attention(query, key, value, *args, **kwargs)

        if query.is_cpu != on_cpu:
            return attention(query, key, value, *args, **kwargs)
        if torch.compiler.is_compiling():
            return call()
        with _SWITCHING:
            return call()

    return guarded


def avoid_cpu(attention: Attention) -> Attention:
    """Let torch choose any kernel but the fused CPU one."""
    return _avoiding("flash", attention, on_cpu=True)


def avoid_efficient(attention: Attention) -> Attention:
    """Let torch choose any kernel but memory-efficient attention."""
    return _avoiding("mem_efficient", attention)


def avoid_flash(attention: Attention) -> Attention:
    """Let torch choose any kernel but flash attention."""
    return _avoiding("flash", attention)


def avoid_cudnn(attention: Attention) -> Attention:
    """Let torch choose any kernel but cuDNN."""
    return _avoiding("cudnn", attention)


def reject_invalid(attention: Attention) -> Attention:
    """Raise on the invalid calls that some kernels answer or crash on."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options, keys = by_name(args, kwargs), key.shape[-2]
        mask = mask_with_data(options)
        if value.shape[-2] != keys:
            raise RuntimeError(f"there are {keys} keys and {value.shape[-2]} values")
        if options.get("enable_gqa") and query.shape[-3] and not (key.shape[-3] and value.shape[-3]):
            raise RuntimeError("with enable_gqa, K and V need at least one head")
        if mask is not None and options.get("is_causal"):
            raise RuntimeError("is_causal takes no mask")
        if mask is not None and mask.dim() and mask.shape[-1] not in (1, keys):
            raise RuntimeError(f"the mask covers {mask.shape[-1]} keys, and there are {keys}")
        return attention(query, key, value, *args, **kwargs)

    return guarded
