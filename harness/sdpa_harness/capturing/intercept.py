"""Defines an SDPA call as an object, and sends every SDPA call of the process to a handler.

The handler sits in torch's dispatcher, so it sees the calls of all threads and of nn.MultiheadAttention. It runs after
autocast, and after any guard (a workaround that wraps SDPA).
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from sdpa_harness.guards.built_in import Attention, options_by_name

disable_dynamo = _disable_dynamo  # Unlike torch.compiler.disable, this imports the compiler only on first use.

SDPA = torch.ops.aten.scaled_dot_product_attention.default
_DEVICE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
AUTOGRAD_KEYS = tuple(f"Autograd{key}" for key in _DEVICE_KEYS)
# Inference mode skips the autograd keys, and vmap would decompose the call before it reached either.
_KEYS = (*_DEVICE_KEYS, *AUTOGRAD_KEYS, "AutogradNestedTensor", "FuncTorchVmapMode")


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
    """Sends the block's SDPA calls to the handler. The handler's own calls go on to the next handler, or to torch."""
    library = torch.library.Library("aten", "IMPL")
    if not _handlers:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that vmap's own kernel is overridden.
            for key in _KEYS:
                library.impl(SDPA, _kernel, key)
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        library._destroy()


@disable_dynamo
def _kernel(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    running = _handlers_running.get()
    if not (remaining := _handlers[running:]):
        return SDPA._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, q, k, v, *args, **kwargs)
    _handlers_running.set(running + 1)
    try:
        return remaining[0](Call.of(q, k, v, **options_by_name(args, kwargs)))
    finally:
        _handlers_running.set(running)
