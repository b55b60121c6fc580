"""Defines an SDPA call as an object, and sends every SDPA call of the process to a handler.

The handler sits in torch's dispatcher, so it sees the calls of all threads and of nn.MultiheadAttention. It runs after
autocast, and after any guard (a workaround that wraps SDPA).
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.capturing import dispatch
from sdpa_harness.guards.built_in import Attention, options_by_name

SDPA = torch.ops.aten.scaled_dot_product_attention.default
# Inference mode skips the autograd keys, and vmap would decompose the call before it reached either.
_KEYS = (*dispatch.AUTOGRAD_KEYS, "AutogradNestedTensor", dispatch.ABOVE_DEVICES, "FuncTorchVmapMode")


@dataclass(frozen=True)
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # This holds only the options that differ from SDPA's defaults.

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, /, **options: Any) -> "Call":
        given = {name: each for name, each in options.items() if each is not None}
        return cls(q, k, v, {name: each for name, each in given.items() if name in ("attn_mask", "scale") or each})

    @property
    def tensors(self) -> dict[str, Tensor]:
        mask = {"mask": self.options["attn_mask"]} if "attn_mask" in self.options else {}
        return {"q": self.q, "k": self.k, "v": self.v, **mask}

    @property
    def needs_grad(self) -> list[str]:
        """The names of the tensors that a backward would give gradients to."""
        return [name for name, tensor in self.tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return self.with_tensors(**{name: function(tensor) for name, tensor in self.tensors.items()})

    def with_tensors(self, **new: Tensor) -> "Call":
        mask = {"attn_mask": new.pop("mask")} if "mask" in new else {}
        return replace(self, options=self.options | mask, **new)

    def masked(self, visible: Tensor) -> "Call":
        """Returns the call with a mask that also hides the keys where `visible` is False."""
        mask = self.tensors.get("mask", visible)
        return self.with_tensors(mask=mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf))

    def with_causal_mask(self, diagonal: int = 0) -> "Call":
        """Returns the call with a lower triangular mask in place of `is_causal`."""
        lower = torch.ones(self.q.shape[-2], self.k.shape[-2], dtype=torch.bool, device=self.q.device).tril(diagonal)
        return Call.of(self.q, self.k, self.v, **self.masked(lower).options | {"is_causal": False})

    def with_padding_mask(self, q_lens: list[int], kv_lens: list[int]) -> "Call":
        """Returns the call with a mask that also hides the queries and keys beyond each batch item's lengths."""

        def is_used(lengths: list[int], tensor: Tensor) -> Tensor:
            positions = torch.arange(tensor.shape[-2], device=tensor.device)
            return positions < positions.new_tensor(lengths).view(-1, *(1,) * (tensor.dim() - 2))

        return self.masked(is_used(q_lens, self.q).unsqueeze(-1) & is_used(kv_lens, self.k).unsqueeze(-2))

    def run(self, attention: Attention = F.scaled_dot_product_attention) -> Tensor:
        return attention(self.q, self.k, self.v, **self.options)


_handlers: list[Callable[[Call], Tensor]] = []
_handlers_running = ContextVar("handlers_running", default=0)  # Each thread has its own count.


@contextlib.contextmanager
def intercepting(handler: Callable[[Call], Tensor]) -> Iterator[None]:
    """Sends the block's SDPA calls to the handler. The handler's own calls go on to the next handler, or the kernel."""
    with contextlib.nullcontext() if _handlers else dispatch.hooking(SDPA, _on_call, _KEYS, dispatch.COMPOSITE):
        _handlers.append(handler)
        try:
            yield
        finally:
            _handlers.remove(handler)


def is_replaced_on(device: torch.device) -> bool:
    """Tells a handler whether a library has registered its own kernel for the whole operator."""
    key = device.type.upper() if device.type in ("cpu", "cuda", "xpu", "mps") else "PrivateUse1"
    keys = {f"Autograd{key}", *dispatch.device_keys(key), f"{dispatch.COMPOSITE}[alias] (inactive)"}
    return any(hook.registered & keys for hook in dispatch.hooks_of(SDPA))


def _on_call(next_kernel: Attention, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    running = _handlers_running.get()
    if not (remaining := _handlers[running:]) or q.is_meta:
        return next_kernel(q, k, v, *args, **kwargs)
    _handlers_running.set(running + 1)
    try:
        return remaining[0](Call.of(q, k, v, **options_by_name(args, kwargs)))
    finally:
        _handlers_running.set(running)
