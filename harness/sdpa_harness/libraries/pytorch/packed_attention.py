"""Runs packed requests on torch's kernels and on vLLM's. Each function takes Q, K, V, the output and the batch."""

import importlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.libraries import refusals

Sdpa = Callable[..., Tensor]
# vLLM's engine splits each request's keys into this many segments, unless a batch fills this many programs without.
_VLLM_SEGMENTS, _VLLM_FULL_GRID = 16, 128


def _lacking(batch: Any, *features: str) -> None:
    if given := [name for name in features if getattr(batch, name) is not None]:
        raise NotImplementedError(f"has no {given[0]}")


def _gathered(cache: Tensor, batch: Any) -> Tensor:
    """Returns the cache as (rows, max_keys, KV heads, features). Entries past a row's length are arbitrary."""
    key = torch.arange(batch.max_keys, device=cache.device)
    if batch.block_table is None:
        return cache[(batch.key_start[:-1, None] + key).clamp(max=len(cache) - 1)]
    return cache[batch.block_table[:, key // cache.shape[1]], key % cache.shape[1]]


def gather(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, sdpa: Sdpa = F.scaled_dot_product_attention
) -> None:
    """Makes one masked SDPA call whose shapes do not depend on the requests' lengths, so that a graph can replay it."""
    _lacking(batch, "softcap")
    starts, lengths = batch.query_start.long(), batch.kv_lens[:, None, None]
    row, column, token = (
        torch.arange(size, device=query.device) for size in (batch.max_queries, batch.max_keys, len(query))
    )
    ahead = column - row[:, None] - (lengths - starts.diff()[:, None, None])
    visible = (column < lengths) & ((ahead <= 0) | (not batch.causal))
    visible &= True if batch.window is None else ahead >= -batch.window
    visible |= ~visible.any(-1, keepdim=True)  # Some kernels give NaN for a padded row that sees no key.
    k, v = (torch.where((column < lengths).mT[..., None], _gathered(each, batch), 0) for each in (key, value))
    k, v = (each.repeat_interleave(query.shape[1] // each.shape[2], 2).transpose(1, 2) for each in (k, v))
    q = query[(starts[:-1, None] + row).clamp(max=len(query) - 1)].transpose(1, 2)
    dense = sdpa(q, k, v, attn_mask=visible[:, None], scale=batch.scale)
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


def gather_each(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, sdpa: Sdpa = F.scaled_dot_product_attention
) -> None:
    """Makes one SDPA call for each row, for a kernel that takes no mask."""
    _lacking(batch, "softcap", "window")
    bias = importlib.import_module("torch.nn.attention.bias")
    for tokens, q, *cache in _rows(query, key, value, batch):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in cache)
        options = {"attn_mask": bias.causal_lower_right(len(q), len(k))} if batch.causal and len(q) > 1 else {}
        out[tokens] = sdpa(*(each.transpose(0, 1)[None] for each in (q, k, v)), scale=batch.scale, **options)[
            0
        ].transpose(0, 1)


def nested(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any) -> None:
    _lacking(batch, "softcap", "window")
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
    _lacking(batch, "softcap")
    if query.dtype not in (torch.float16, torch.bfloat16) or key.shape != value.shape:
        raise NotImplementedError("flash attention takes half precision, and a V of K's shape")
    options = {
        "scale": batch.scale,
        "window_size": (-1 if batch.window is None else batch.window, 0 if batch.causal else -1),
    }
    options |= {"enable_gqa": True} if query.shape[1] != key.shape[-2] else {}
    key_start = batch.key_start
    if batch.block_table is not None:
        if torch.version.hip and str(torch.backends.cuda.preferred_rocm_fa_library()).endswith(".Ck"):
            raise NotImplementedError("torch gives CK no block table")
        options |= {"block_table": batch.block_table, "seqused_k": batch.kv_lens}
        # It wants these too, though the table says where the keys lie. They are summed on the device, for a graph.
        key_start = F.pad(batch.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
    function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    with refusals.declining("varlen", "flash-attn"):
        found = function(query, key, value, batch.query_start, key_start, batch.max_queries, batch.max_keys, **options)
    out.copy_(found)


def _vllm_split_kv(query: Tensor, kv_heads: int) -> dict[str, Any]:
    """Returns the threshold and the scratch memory without which the kernel never splits a request's keys."""
    tokens, heads, features = query.shape
    shape, padded = (tokens, heads, _VLLM_SEGMENTS), 1 << (features - 1).bit_length()
    return {
        "seq_threshold_3D": _VLLM_FULL_GRID // kv_heads,
        "num_par_softmax_segments": _VLLM_SEGMENTS,
        "softmax_segm_output": query.new_empty(*shape, padded, dtype=torch.float32),
        "softmax_segm_max": query.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": query.new_empty(shape, dtype=torch.float32),
    }


def vllm(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    batch: Any,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    if batch.block_table is None or key.shape != value.shape:
        raise NotImplementedError("takes a paged cache, with a V of K's shape")
    if query.dtype == torch.float64 or (query.is_cpu and query.dtype == torch.bfloat16):
        raise NotImplementedError("takes no float64, and Triton's interpreter multiplies bfloat16 wrongly")
    if query.is_cuda and not torch.version.hip:  # vLLM's engine refuses these before it calls the kernel.
        least = {torch.float8_e4m3fn: (8, 9), torch.bfloat16: (8, 0)}.get(key.dtype, (0, 0))
        if torch.cuda.get_device_capability(query.device) < least:
            raise NotImplementedError(f"a cache of {key.dtype} needs compute capability {least[0]}.{least[1]}")
    if query.is_cpu:  # Without CUDA_VISIBLE_DEVICES, vLLM swaps Triton for a placeholder.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    kernels = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    kernels.unified_attention(
        *(query, key, value, out, batch.query_start, batch.max_queries, batch.kv_lens, batch.max_keys, batch.scale),
        *(batch.causal, (-1, -1) if batch.window is None else (batch.window, 0), batch.block_table),
        *(batch.softcap or 0, None, k_scale, v_scale),
        **_vllm_split_kv(query, key.shape[2]),
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        kv_quant_mode=kernels.KVQuantMode.NONE if k_scale is None else kernels.KVQuantMode.FP8_PER_TENSOR,
    )
