"""Restates a call of a transformers or diffusers attention function as an SDPA call, or raises CaseError."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.capturing.describe import causal_as_mask, showing_only
from sdpa_harness.capturing.hooks import audience
from sdpa_harness.capturing.intercept import Call

Entry = Callable[..., Any]
Arguments = dict[str, Any]

_TENSORS = ("query", "key", "value")
_UNDERSTOOD = {
    *("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "dropout", "scaling", "sliding_window", "softcap"),
    *("module", *_TENSORS, "attention_mask", "position_ids", "cache_position", "use_cache"),
}
# These change the result even where they reach an entry through its **kwargs.
_NOT_EXPRESSED = ("s_aux", "position_bias", "head_mask", "cache", "cu_seq_lens_q")


@dataclass(frozen=True)
class Restated:
    call: Call
    arguments: Callable[[Call], tuple[Sequence[Any], Arguments]]  # It gives the entry's arguments for another Q, K, V.
    complete: Callable[[Call], Call] = lambda call: call


def _require_understood(function: Entry, tensors: Sequence[Any], given: Arguments) -> None:
    if not all(isinstance(each, Tensor) and audience.is_plain(each) and each.dim() == 4 for each in tensors):
        raise CaseError("its Q, K and V are not plain 4-D tensors")
    named = {*inspect.signature(function).parameters, *_NOT_EXPRESSED} - _UNDERSTOOD
    if unknown := [name for name, each in given.items() if name in named and each is not None and each is not False]:
        raise CaseError(f"it has the argument {unknown[0]}")


def of_diffusers(function: Entry, args: Sequence[Any], given: Arguments) -> Restated:
    _require_understood(function, list(map(given.get, _TENSORS)), given)
    (q, k, v), mask = (given[name].transpose(1, 2) for name in _TENSORS), given.get("attn_mask")
    if mask is not None and mask.dim() != 4 and mask.shape != (len(q), k.shape[2]):
        raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
    options = {name: given.get(name) for name in ("dropout_p", "is_causal", "scale")}
    mask = None if mask is None else (mask if mask.dim() == 4 else mask[:, None, None]).detach()

    def arguments(call: Call) -> tuple[Sequence[Any], Arguments]:
        tensors = (each.transpose(1, 2) for each in (call.q, call.k, call.v))
        return args, given | dict(zip(_TENSORS, tensors, strict=True))

    return Restated(Call.of(q, k, v, attn_mask=mask, enable_gqa=q.shape[1] != k.shape[1], **options), arguments)


def of_transformers(function: Entry, args: Sequence[Any], given: Arguments) -> Restated:
    """In compiled code, the layer's `is_causal` stands in the layer's place."""
    if not 4 <= len(args) <= 5:
        raise CaseError("it is not called with a module, Q, K and V")
    _require_understood(function, args[1:4], given)
    (layer, q, k, v), mask = args[:4], args[4] if args[4:] else given.get("attention_mask")
    options = {"dropout_p": given.get("dropout"), "scale": given.get("scaling"), "softcap": given.get("softcap")}
    is_causal = layer if isinstance(layer, bool) else getattr(layer, "is_causal", True)
    return Restated(
        Call.of(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options),
        lambda call: ((layer, call.q, call.k, call.v, *args[4:]), given),
        functools.partial(_with_transformers_mask, is_causal, mask, given),
    )


def _with_transformers_mask(layer_is_causal: bool, mask: Any, given: Arguments, call: Call) -> Call:
    """A 4-D mask says all. Otherwise the entry itself applies causality, the window and a mask of padding tokens."""
    rows, keys = call.q.shape[2], call.k.shape[2]
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return call.holding(mask=mask.detach()[..., :keys])
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(call.q), keys)):
        raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
    positions = given.get("position_ids")
    if mask is None and positions is not None and (positions.diff() != 1).any():
        raise CaseError("its position_ids may mark packed sequences")
    is_causal = layer_is_causal if given.get("is_causal") is None else given["is_causal"]
    if is_causal and rows > 1:
        if mask is None and rows != keys:  # After a cache it aligns at the end, and in a static cache at the start.
            raise CaseError("it does not say where its queries lie among the keys")
        call = replace(call, options=call.options | {"is_causal": True})
        call = call if rows == keys else causal_as_mask(call, keys - rows)
    if (window := given.get("sliding_window")) and window < keys:
        key = torch.arange(keys, device=call.q.device)
        call = showing_only(call, (key - key[keys - rows :, None]).abs() < window)
    if mask is not None:
        tokens = mask.bool()[:, None, None]
        call = showing_only(
            call, tokens & tokens.mT[:, :, -rows:] if rows == keys or (is_causal and rows > 1) else tokens
        )
    return call
