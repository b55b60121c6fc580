"""Hands every SDPA call of the process to a function.

It sits in torch's dispatcher, so it sees all threads and nn.MultiheadAttention, after autocast and installed guards.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from sdpa_harness.guards.calls import Attention, by_name

_OP = torch.ops.aten.scaled_dot_product_attention.default
_DEVICE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
AUTOGRAD_KEYS = tuple(f"Autograd{key}" for key in _DEVICE_KEYS)
# Inference mode skips the autograd keys, and vmap would take the call apart before it reached either.
_KEYS = (*_DEVICE_KEYS, *AUTOGRAD_KEYS, "AutogradNestedTensor", "FuncTorchVmapMode")


@dataclass(frozen=True)
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # It holds only the options that differ from SDPA's defaults.

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, /, **options: Any) -> "Call":
        given = {name: each for name, each in options.items() if each is not None}
        return cls(q, k, v, {name: each for name, each in given.items() if name in ("attn_mask", "scale") or each})

    @property
    def tensors(self) -> dict[str, Tensor]:
        mask = {"mask": self.options["attn_mask"]} if "attn_mask" in self.options else {}
        return {"q": self.q, "k": self.k, "v": self.v, **mask}

    @property
    def learned(self) -> list[str]:
        """The tensors that a backward would give gradients to."""
        return [name for name, tensor in self.tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return self.holding(**{name: function(tensor) for name, tensor in self.tensors.items()})

    def holding(self, **new: Tensor) -> "Call":
        mask = {"attn_mask": new.pop("mask")} if "mask" in new else {}
        return replace(self, options=self.options | mask, **new)

    def on(self, attention: Attention = F.scaled_dot_product_attention) -> Tensor:
        return attention(self.q, self.k, self.v, **self.options)


Handler = Callable[[Call], Tensor]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def disable_dynamo(function: _Function) -> _Function:
    """Keeps torch.compile from tracing a function. Unlike the public way, it imports the compiler on first use."""
    return cast(_Function, _disable_dynamo(function))


class _Depth(threading.local):
    handlers_running = 0


_handlers: list[Handler] = []
_depth = _Depth()


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Sends SDPA calls to the handler within the block. Its own calls go on to the next handler, or to torch."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that vmap's own kernel is set aside.
        for key in () if _handlers else _KEYS:
            library.impl(_OP, _kernel, key)
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        library._destroy()


@disable_dynamo
def _kernel(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    waiting = _handlers[_depth.handlers_running :]
    if not waiting:
        return _OP._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, q, k, v, *args, **kwargs)
    _depth.handlers_running += 1
    try:
        return waiting[0](Call.of(q, k, v, **by_name(args, kwargs)))
    finally:
        _depth.handlers_running -= 1
