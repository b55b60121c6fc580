"""Hands every SDPA call of the process to a function.

It sits in torch's dispatcher, so it sees all threads and nn.MultiheadAttention, after autocast and installed guards.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.guards.calls import Attention, by_name

_OP = torch.ops.aten.scaled_dot_product_attention.default
_DEVICE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")


@dataclass(frozen=True)
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # It holds only the options that differ from SDPA's defaults.

    @property
    def tensors(self) -> dict[str, Tensor]:
        mask = {"mask": self.options["attn_mask"]} if "attn_mask" in self.options else {}
        return {"q": self.q, "k": self.k, "v": self.v, **mask}

    @property
    def learned(self) -> list[str]:
        """The tensors that a backward would give gradients to."""
        return [name for name, tensor in self.tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Call":
        new = {name: function(tensor) for name, tensor in self.tensors.items()}
        mask = {"attn_mask": new.pop("mask")} if "mask" in new else {}
        return replace(self, options=self.options | mask, **new)

    def on(self, attention: Attention = F.scaled_dot_product_attention) -> Tensor:
        return attention(self.q, self.k, self.v, **self.options)


Handler = Callable[[Call], Tensor]


class _Depth(threading.local):
    handlers_running = 0


_handlers: list[Handler] = []
_depth = _Depth()


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Sends SDPA calls to the handler within the block. Its own calls go on to the next handler, or to torch."""
    library = torch.library.Library("aten", "IMPL")
    for key in () if _handlers else _DEVICE_KEYS:
        library.impl(_OP, _kernel, key)  # Inference mode reaches this one.
        library.impl(_OP, _kernel, f"Autograd{key}")
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        library._destroy()


def _kernel(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    waiting = _handlers[_depth.handlers_running :]
    if not waiting:
        return _OP._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, q, k, v, *args, **kwargs)
    options = {
        name: option
        for name, option in by_name(args, kwargs).items()
        if option is not None and (name in ("attn_mask", "scale") or option)
    }
    _depth.handlers_running += 1
    try:
        return waiting[0](Call(q, k, v, options))
    finally:
        _depth.handlers_running -= 1
