"""Runs packed requests (variable-length sequences, concatenated along the token dim) on torch's kernels.

Each function writes to `out`. `batch` holds the lengths and offsets of the sequences, which are called rows.
"""

import importlib
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.libraries import refusals

_SDPA = F.scaled_dot_product_attention


def _decline_if_used(batch: Any, *features: str) -> None:
    for name in features:
        if getattr(batch, name) is not None:
            raise NotImplementedError(f"has no {name}")


def _gathered(cache: Tensor, batch: Any) -> Tensor:
    """Returns the cache as (rows, max_keys, KV heads, features). Entries past a row's length are arbitrary."""
    key = torch.arange(batch.max_keys, device=cache.device)
    if batch.block_table is None:
        return cache[(batch.key_start[:-1, None] + key).clamp(max=len(cache) - 1)]
    return cache[batch.block_table[:, key // cache.shape[1]], key % cache.shape[1]]


def gather(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, sdpa: Any = _SDPA) -> None:
    """Makes one masked SDPA call whose shapes do not depend on the requests' lengths, so a CUDA graph can replay it."""
    _decline_if_used(batch, "softcap")
    starts, lengths = batch.query_start.long(), batch.kv_lens[:, None, None]
    row, column = (torch.arange(size, device=query.device) for size in (batch.max_queries, batch.max_keys))
    ahead = column - row[:, None] - (lengths - starts.diff()[:, None, None])
    visible = (column < lengths) & ((ahead <= 0) | (not batch.causal))
    if batch.window is not None:
        visible &= ahead >= -batch.window
    visible |= ~visible.any(-1, keepdim=True)  # Some kernels give NaN for a padded row that sees no key.
    k, v = (torch.where((column < lengths).mT[..., None], _gathered(each, batch), 0) for each in (key, value))
    k, v = (each.repeat_interleave(query.shape[1] // each.shape[2], 2).transpose(1, 2) for each in (k, v))
    q = query[(starts[:-1, None] + row).clamp(max=len(query) - 1)].transpose(1, 2)
    dense = sdpa(q, k, v, attn_mask=visible[:, None], scale=batch.scale)
    token = torch.arange(len(query), device=query.device)
    owner = (torch.searchsorted(starts, token, right=True) - 1).clamp(max=len(dense) - 1)
    out.copy_(dense[owner, :, (token - starts[owner]).clamp(max=batch.max_queries - 1)])


def _rows(query: Tensor, key: Tensor, value: Tensor, batch: Any) -> list[tuple[slice, Tensor, Tensor, Tensor]]:
    """Returns the token range, Q, K and V of each row that has queries and keys. It reads the lengths on the host."""
    k, v = _gathered(key, batch), _gathered(value, batch)
    spans = zip(itertools.pairwise(batch.query_start.tolist()), batch.kv_lens.tolist(), strict=True)
    return [
        (slice(first, last), query[first:last], k[row, :keys], v[row, :keys])
        for row, ((first, last), keys) in enumerate(spans)
        if last > first and keys
    ]


def gather_each(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, sdpa: Any = _SDPA) -> None:
    """Makes one SDPA call for each row, for a kernel that supports no mask."""
    _decline_if_used(batch, "softcap", "window")
    bias = importlib.import_module("torch.nn.attention.bias")
    for tokens, q, *cache in _rows(query, key, value, batch):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in cache)
        options = {"attn_mask": bias.causal_lower_right(len(q), len(k))} if batch.causal and len(q) > 1 else {}
        dense = sdpa(*(each.transpose(0, 1)[None] for each in (q, k, v)), scale=batch.scale, **options)
        out[tokens] = dense[0].transpose(0, 1)


def nested(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any) -> None:
    _decline_if_used(batch, "softcap", "window")
    tokens, queries, *cache = zip(*_rows(query, key, value, batch), strict=True)
    causal = batch.causal and batch.max_queries > 1
    if causal and list(map(len, queries)) != list(map(len, cache[0])):
        raise NotImplementedError("its causal diagonal runs through the top-left corner")
    group = query.shape[1] // key.shape[-2]
    parts = (queries, *([each.repeat_interleave(group, 1) for each in rows] for rows in cache))
    q, k, v = (torch.nested.nested_tensor(list(rows), layout=torch.jagged).transpose(1, 2) for rows in parts)
    with refusals.declining("nested"):
        jagged = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=batch.scale)
    for span, rows in zip(tokens, jagged.transpose(1, 2).unbind(), strict=True):
        out[span] = rows


def varlen(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any) -> None:
    """Calls torch.nn.attention.varlen.varlen_attn, which chooses flash attention or cuDNN."""
    _decline_if_used(batch, "softcap")
    if query.dtype not in (torch.float16, torch.bfloat16) or key.shape != value.shape:
        raise NotImplementedError("flash attention takes half precision, and a V of K's shape")
    window = (-1 if batch.window is None else batch.window, 0 if batch.causal else -1)
    options = {"scale": batch.scale, "window_size": window}
    if query.shape[1] != key.shape[-2]:  # Older releases lack the keyword.
        options["enable_gqa"] = True
    key_start = batch.key_start
    if batch.block_table is not None:
        if torch.version.hip and str(torch.backends.cuda.preferred_rocm_fa_library()).endswith(".Ck"):
            raise NotImplementedError("torch gives CK no block table")
        options |= {"block_table": batch.block_table, "seqused_k": batch.kv_lens}
        # varlen_attn needs key offsets even with a block table. Summing on the device lets a CUDA graph capture it.
        key_start = F.pad(batch.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
    function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    with refusals.declining("varlen", "flash-attn"):
        found = function(query, key, value, batch.query_start, key_start, batch.max_queries, batch.max_keys, **options)
    out.copy_(found)
