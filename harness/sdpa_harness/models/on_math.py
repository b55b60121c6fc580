"""Runs a model with every SDPA call on MATH, and notes what its calls are like."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.capturing.hooks import hidden_from_program, is_plain
from sdpa_harness.capturing.intercept import SDPA, Call
from sdpa_harness.capturing.live_check import nonfinite_input
from sdpa_harness.guards.built_in import FUSED_KERNELS, HIDDEN_BELOW, Guard, is_enabled, options_by_name
from sdpa_harness.models.loading import Model
from sdpa_harness.models.precision import is_in_backward
from sdpa_harness.models.tracing import trace
from sdpa_harness.oracle.fingerprints import digest_of


def enabled_kernels() -> frozenset[str]:
    return frozenset(filter(is_enabled, FUSED_KERNELS))


def on_math(call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return call.run(SDPA.decompose)  # A library may have registered its own kernel for the operator.


class MathRun:
    """One such run. Dropout is only counted, since its random numbers depend on shapes that a patch may change."""

    def __init__(
        self,
        model: Model,
        layers: set[str],
        guard: Guard | None = None,
        precision: contextlib.AbstractContextManager[Any] | None = None,
        *,
        moves_hidden_rows: bool = False,
        around_kernel: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.signatures: list[Hashable] = []  # Each call has one, and so has each grad_out.
        self.dtypes: set[torch.dtype] = set()
        self.kernels: set[str] = set()  # The model has left these kernels enabled for some call.
        self.dropouts: Counter[float] = Counter()  # Each rate was applied so many times.
        self.has_backward = self.has_hidden_rows = self.has_nonfinite_input = False
        self._moves_hidden_rows, self._around_kernel = moves_hidden_rows, around_kernel
        attention = guard(self._attention) if guard else self._attention
        with mock.patch.multiple(torch._VF, dropout=self._dropout, dropout_=self._dropout):
            self.trace = trace(model, lambda call, layer: call.run(attention), layers, precision)

    def _dropout(self, tensor: Tensor, rate: float, is_training: bool = True) -> Tensor:
        if rate and is_training and not is_in_backward():  # A checkpoint would count twice.
            self.dropouts[rate] += 1
        return tensor

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = Call.of(query, key, value, **options_by_name(args, kwargs))
        with self._around_kernel():
            with hidden_from_program():
                plain = {name: each for name, each in call.tensors.items() if is_plain(each) and not each.is_nested}
                self.signatures.append(_signature(plain, call.options))
                self.has_nonfinite_input |= bool(nonfinite_input(plain))
                hidden_rows = _hidden_rows(plain["mask"]) if "mask" in plain else None
            self.dtypes.add(query.dtype)
            self.kernels |= enabled_kernels()
            self.has_hidden_rows |= hidden_rows is not None
            self._dropout(query, call.options.pop("dropout_p", 0))
            out = on_math(call)
        if out.grad_fn:
            out.grad_fn.register_prehook(self._note_backward)
        return out + hidden_rows if self._moves_hidden_rows and hidden_rows is not None else out

    def _note_backward(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.has_backward = True
        self.signatures += [each.stride() for each in gradients if each is not None and not each.is_nested]


def _signature(tensors: dict[str, Tensor], options: dict[str, Any]) -> Hashable:
    """Returns all that a kernel can know of a call, apart from the values of Q, K and V."""
    layouts = [(name, t.dtype, t.shape, t.stride(), t.data_ptr() % 16, t.requires_grad) for name, t in tensors.items()]
    others = sorted((name, each) for name, each in options.items() if name != "attn_mask")
    return (*layouts, *others, digest_of(tensors["mask"]) if "mask" in tensors else None)


def _hidden_rows(mask: Tensor) -> Tensor | None:
    """Marks the queries that see no key, or returns None if there are none."""
    hidden = (~mask if mask.dtype == torch.bool else mask < HIDDEN_BELOW).all(-1, keepdim=True)
    return hidden if hidden.any() else None
