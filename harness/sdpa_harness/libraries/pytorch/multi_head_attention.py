"""Runs the two paths of nn.MultiheadAttention that make no SDPA call, with projections that change nothing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FULL_MASK = 2  # This is the fast path's `mask_type` for a mask of the shape (batch, heads, queries, keys).


def _embedded(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> list[Tensor]:
    """Returns them as (batch, tokens, heads * features), with the scale in Q, since the layer's own is fixed."""
    if value.shape[3] != query.shape[3]:
        raise NotImplementedError("V must have the head dim of Q")
    query = query if scale is None else query * (scale * math.sqrt(query.shape[3]))
    return [each.transpose(1, 2).flatten(2) for each in (query, key, value)]


def _identity(embedded: Tensor) -> Tensor:
    return torch.eye(embedded.shape[2], dtype=embedded.dtype, device=embedded.device)


def _layers_mask(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """In the layer's bool masks, True hides a key."""
    shape = (*query.shape[:3], key.shape[2])
    mask = query.new_ones(shape[2:], dtype=torch.bool).tril() if is_causal else mask
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise NotImplementedError("an additive mask must have the dtype of Q")
    return None if mask is None else (~mask if mask.dtype == torch.bool else mask).expand(shape)


def with_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    report: dict[str, Any] | None = None,
) -> Tensor:
    q, k, v = (each.transpose(0, 1) for each in _embedded(query, key, value, scale))
    same, mask, heads = _identity(q), _layers_mask(query, key, attn_mask, is_causal), query.shape[1]
    out, _ = F.multi_head_attention_forward(
        *(q, k, v, len(same), heads, same.repeat(3, 1), None, None, None, False, 0.0, same, None),
        attn_mask=None if mask is None else mask.flatten(0, 1),
        need_weights=True,
    )
    return torch.unflatten(out, 2, (heads, -1)).permute(1, 2, 0, 3)


def fast_path(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    report: dict[str, Any] | None = None,
) -> Tensor:
    if query.shape != key.shape or any(each.requires_grad for each in (query, key, value)):
        raise NotImplementedError("the fast path is for inference, with as many keys as queries")
    q, k, v = _embedded(query, key, value, scale)
    same, mask, heads = _identity(q), _layers_mask(query, key, attn_mask, is_causal), query.shape[1]
    projections = (same.repeat(3, 1), same.new_zeros(3 * len(same)), same, same.new_zeros(len(same)))
    with torch.no_grad():
        out: Tensor = torch._native_multi_head_attention(
            q, k, v, len(same), heads, *projections, mask, mask_type=None if mask is None else _FULL_MASK
        )[0]
    return torch.unflatten(out, 2, (heads, -1)).transpose(1, 2)
