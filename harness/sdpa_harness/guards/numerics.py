"""Defines the guards that give a kernel other numbers with the same meaning."""

import math
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.guards.calls import Attention, by_name, mask_with_data

_FILL = -(2**13)  # A mask value below this hides its key. It is above -1e4 as bf16 rounds it.


def _lifted(mask: Tensor, top: Tensor) -> Tensor:
    """Return the mask with each row of finite fill shifted so that its maximum is 0. Softmax ignores the shift."""
    return mask - torch.where((top < _FILL) & top.isfinite(), top, 0)


def cast_mask(attention: Attention) -> Attention:
    """Cast an additive mask to the query's dtype."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = by_name(args, kwargs)
        mask = mask_with_data(options)
        if mask is not None and mask.dtype not in (torch.bool, query.dtype):
            # A plain cast would turn a row of finfo.min into one with no visible key.
            options["attn_mask"] = _lifted(mask, mask.detach().amax(-1, keepdim=True)).to(query.dtype)
        return attention(query, key, value, **options)

    return guarded


def rescue_rows(attention: Attention) -> Attention:
    """Unmask each row that sees no key. It gets zeros, or under a finite fill the softmax of its scores."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = by_name(args, kwargs)
        if (mask := mask_with_data(options)) is None:
            return attention(query, key, value, **options)
        if mask.dtype == torch.bool:
            empty = ~mask.any(-1, keepdim=True)
            options["attn_mask"] = mask | empty
        else:
            top = mask.detach().amax(-1, keepdim=True)
            empty = top == -math.inf
            options["attn_mask"] = _lifted(mask, top).masked_fill(empty, 0)
        return torch.where(empty, 0, attention(query, key, value, **options))

    return guarded


def fold_scale(attention: Attention) -> Attention:
    """Multiply Q by an explicit scale, and pass a scale of 1."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = by_name(args, kwargs)
        if options.get("scale") is not None and options["scale"] != 1:
            query, options["scale"] = query * options["scale"], 1.0
        return attention(query, key, value, **options)

    return guarded
