"""Calls an entry of diffusers' registry of attention backends as its models do, on (B, S, H, D) views."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor

from sdpa_harness.libraries import refusals

_REGISTRY = attention_dispatch._AttentionBackendRegistry


def entries() -> dict[str, Callable[..., Any]]:
    return {getattr(name, "value", name): function for name, function in _REGISTRY._backends.items()}


def why_unusable(entry: str, device: torch.device) -> str | None:
    """Asks diffusers whether it has the entry's package, and supports this device. Nothing is downloaded."""
    plain = torch.empty(1, 2, 2, 64, dtype=torch.bfloat16, device=device)
    try:
        attention_dispatch._check_attention_backend_requirements(attention_dispatch.AttentionBackendName(entry))
    except (RuntimeError, ValueError) as error:
        return str(error).rpartition(". Please ")[2].rstrip(".")  # The text after "Please" names what is missing.
    return _violation([each for each in _REGISTRY._constraints[entry] if "device" in each.__name__], plain)


def accepted(entry: str, examples: dict[Any, Tensor]) -> tuple[Any, ...]:
    """Returns the keys of the example queries that the entry accepts. A constraint that rejects them all is ignored."""
    remaining = list(examples)
    for constraint in _REGISTRY._constraints[entry]:
        remaining = [each for each in remaining if not _violation([constraint], examples[each])] or remaining
    return tuple(remaining)


def _violation(constraints: Sequence[Callable[..., None]], query: Tensor, **given: Any) -> str | None:
    call = {"query": query, "key": query, "value": query, "attn_mask": None, "is_causal": False} | given
    try:
        for constraint in constraints:
            constraint(**call)
    except ValueError as error:
        return str(error)
    return None


@functools.cache
def _why_not_loaded(entry: str) -> str | None:
    """Selects the entry once, which is when diffusers downloads a kernel from the hub."""
    try:
        with attention_dispatch.attention_backend(attention_dispatch.AttentionBackendName(entry)):
            return None
    except Exception as error:
        return f"diffusers could not load it: {error}"


def _require_same_meaning(entry: str, mask: Tensor, batch: int, keys: int) -> None:
    """Raises NotImplementedError for a mask that diffusers interprets differently from SDPA, or does not support."""
    if mask.shape[-1] != keys:
        raise NotImplementedError("diffusers takes no mask that broadcasts along the keys")
    if mask.dim() == 3 and len(mask) > 1:
        raise NotImplementedError(
            "diffusers documents a 3-D mask as (batch, queries, keys), where SDPA has heads first"
        )
    if mask.dim() == 2 and len(mask) > 1 and (len(mask) == batch or entry == "xformers"):
        raise NotImplementedError("diffusers reads this 2-D mask as (batch, keys)")
    if "varlen" in entry and any(size > 1 for size in mask.shape[-3:-1]):
        raise NotImplementedError("a varlen backend takes only masks that are the same for all heads and queries")


def attention(query: Tensor, key: Tensor, value: Tensor, *, entry: str, **options: Any) -> Tensor:
    """The options are SDPA's, for which diffusers has the same names."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    mask, is_causal = options.get("attn_mask"), options.get("is_causal", False)
    # diffusers runs its constraints only in its debug mode. Some releases' _check_shape refuses valid calls.
    constraints = [each for each in _REGISTRY._constraints[entry] if each.__name__ != "_check_shape"]
    if reason := _violation(constraints, query, key=key, value=value, attn_mask=mask, is_causal=is_causal):
        raise NotImplementedError(reason)
    # The documentation of the kernels behind these entries rules out two more calls.
    if re.match("_?(flash|sage|aiter)", entry) and value.shape[-1] != query.shape[-1]:
        raise NotImplementedError("V must have the head dim of Q")
    if "sage" in entry and is_causal and query.shape[1] != key.shape[1]:
        raise NotImplementedError("SageAttention is causal only with as many queries as keys")
    if mask is not None:
        _require_same_meaning(entry, mask, len(query), key.shape[1])
    if reason := _why_not_loaded(entry):
        raise NotImplementedError(reason)
    # torch's SDPA rejects unsupported calls before it runs a kernel, so whatever its kernels raise is a real error.
    with refusals.declining("diffusers", *(() if "native" in entry else refusals.BEHIND_REGISTRIES)):
        out: Tensor = attention_dispatch.dispatch_attention_fn(query, key, value, **options, backend=entry)
    return out.transpose(1, 2)
