"""Defines the guards that change how tensors lie in memory, but none of their values."""

from typing import Any

import torch
from torch import Tensor

from sdpa_harness.guards.calls import Attention, by_name, is_causal_bias, mask_with_data

_ROW_ALIGNMENT = 16  # This is counted in elements.
_LOAD_BYTES = 16  # GPU kernels load this many at a time.


def contiguous_qkv(attention: Attention) -> Attention:
    """Call .contiguous() on Q, K and V."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return attention(query.contiguous(), key.contiguous(), value.contiguous(), *args, **kwargs)

    return guarded


def _is_misaligned(tensor: Tensor) -> bool:
    """Return whether a copy would align its rows. Fused kernels refuse or pad all other rows."""
    size = tensor.element_size()
    if not tensor.numel() or tensor.stride(-1) != 1 or tensor.shape[-1] * size % _LOAD_BYTES:
        return False
    # A storage from DLPack may itself be misaligned. Under torch.func, a tensor has no address to ask for.
    address = tensor.storage_offset() * size if torch._C._are_functorch_transforms_active() else tensor.data_ptr()
    return any(step % _LOAD_BYTES for step in (address, *(size * stride for stride in tensor.stride()[:-1])))


def align_qkv(attention: Attention) -> Attention:
    """Copy each of Q, K and V whose address or outer strides are no multiples of 16 bytes."""

    def aligned(tensor: Tensor) -> Tensor:
        # .contiguous() would return a dense view as it is, whatever its offset. Dynamo cannot read an offset.
        needs_a_copy = not tensor.is_nested and (torch.compiler.is_compiling() or _is_misaligned(tensor))
        return tensor.clone(memory_format=torch.contiguous_format) if needs_a_copy else tensor

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return attention(aligned(query), aligned(key), aligned(value), *args, **kwargs)

    return guarded


def _expanded(mask: Tensor | None, rows: int) -> Tensor | None:
    if mask is None or is_causal_bias(mask) or mask.dim() < 2 or mask.shape[-2] != 1 or rows == 1:
        return mask
    return mask.expand(*mask.shape[:-2], rows, mask.shape[-1])


def expand_mask(attention: Attention) -> Attention:
    """Turn a mask whose query dim is 1 into a stride-0 view of the query's length."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args:
            args = (_expanded(args[0], query.shape[-2]), *args[1:])
        elif "attn_mask" in kwargs:
            kwargs["attn_mask"] = _expanded(kwargs["attn_mask"], query.shape[-2])
        return attention(query, key, value, *args, **kwargs)

    return guarded


def align_mask(attention: Attention) -> Attention:
    """Copy the mask out to the full shape of the scores, with each row on a multiple of 16 elements."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = by_name(args, kwargs)
        if (mask := mask_with_data(options)) is not None:
            key_batch = (*key.shape[:-3], 1) if options.get("enable_gqa") else key.shape[:-2]
            rows, keys = (*torch.broadcast_shapes(query.shape[:-2], key_batch), query.shape[-2]), key.shape[-2]
            options["attn_mask"] = mask.new_zeros(*rows, keys + -keys % _ROW_ALIGNMENT)[..., :keys].copy_(mask)
        return attention(query, key, value, **options)

    return guarded


def repeat_kv(attention: Attention) -> Attention:
    """Repeat the heads of K and V in place of enable_gqa."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = by_name(args, kwargs)
        if options.get("enable_gqa") and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], dim=-3) for each in (key, value))
            del options["enable_gqa"]
        return attention(query, key, value, **options)

    return guarded
