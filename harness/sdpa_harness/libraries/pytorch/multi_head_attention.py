"""Runs the two paths of nn.MultiheadAttention that make no SDPA call, with identity projections."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FULL_MASK = 2  # This is the fast path's `mask_type` for a mask of the shape (batch, heads, queries, keys).


def _layer_arguments(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    """Returns Q, K and V as (batch, tokens, heads * features), the layer's mask, and an identity projection."""
    if value.shape[3] != query.shape[3]:
        raise NotImplementedError("V must have the head dim of Q")
    if options.get("scale") is not None:  # The layer's own scale is fixed.
        query = query * (options["scale"] * math.sqrt(query.shape[3]))
    embedded = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
    shape = (*query.shape[:3], key.shape[2])
    mask = query.new_ones(shape[2:], dtype=torch.bool).tril() if options.get("is_causal") else options.get("attn_mask")
    if mask is not None:
        if mask.dtype not in (torch.bool, query.dtype):
            raise NotImplementedError("an additive mask must have the dtype of Q")
        mask = (~mask if mask.dtype == torch.bool else mask).expand(shape)  # In the layer's masks, True hides a key.
    return embedded, mask, torch.eye(embedded[0].shape[2], dtype=query.dtype, device=query.device)


def with_weights(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    embedded, mask, identity = _layer_arguments(query, key, value, options)
    q, k, v = (each.transpose(0, 1) for each in embedded)
    out, _ = F.multi_head_attention_forward(
        *(q, k, v, len(identity), query.shape[1], identity.repeat(3, 1), None, None, None, False, 0.0, identity, None),
        attn_mask=None if mask is None else mask.flatten(0, 1),
        need_weights=True,
    )
    return torch.unflatten(out, 2, (query.shape[1], -1)).permute(1, 2, 0, 3)


def fast_path(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    if query.shape != key.shape or any(each.requires_grad for each in (query, key, value)):
        raise NotImplementedError("the fast path is for inference, with as many keys as queries")
    (q, k, v), mask, identity = _layer_arguments(query, key, value, options)
    width, heads = len(identity), query.shape[1]
    projections = (identity.repeat(3, 1), identity.new_zeros(3 * width), identity, identity.new_zeros(width))
    with torch.no_grad():
        out: Tensor = torch._native_multi_head_attention(
            q, k, v, width, heads, *projections, mask, mask_type=None if mask is None else _FULL_MASK
        )[0]
    return torch.unflatten(out, 2, (heads, -1)).transpose(1, 2)
