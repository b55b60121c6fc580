"""Guards that change how tensors lie in memory, and no value."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Attention = Callable[..., Tensor]


def contiguous_qkv(attention: Attention) -> Attention:
    """Call .contiguous() on Q, K and V."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return attention(query.contiguous(), key.contiguous(), value.contiguous(), *args, **kwargs)

    return guarded


def expand_mask(attention: Attention) -> Attention:
    """Turn a mask whose query dim is 1 into a stride-0 view of the query's length."""

    def expanded(mask: Tensor | None, rows: int) -> Tensor | None:
        if mask is None or mask.dim() < 2 or mask.shape[-2] != 1 or rows == 1:
            return mask
        return mask.expand(*mask.shape[:-2], rows, mask.shape[-1])

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args:
            args = (expanded(args[0], query.shape[-2]), *args[1:])
        elif "attn_mask" in kwargs:
            kwargs["attn_mask"] = expanded(kwargs["attn_mask"], query.shape[-2])
        return attention(query, key, value, *args, **kwargs)

    return guarded
