"""Runs packed (variable-length) requests on vLLM's Triton kernel. On a CPU, the kernel runs in Triton's interpreter."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

# vLLM splits each request's keys into _SEGMENTS parts, unless the unsplit batch already launches _FULL_GRID programs.
_SEGMENTS, _FULL_GRID = 16, 128


def _split_kv(query: Tensor, kv_heads: int) -> dict[str, Any]:
    """Returns the threshold and the scratch memory without which the kernel never splits a request's keys."""
    tokens, heads, features = query.shape
    shape, padded = (tokens, heads, _SEGMENTS), 1 << (features - 1).bit_length()
    return {
        "seq_threshold_3D": _FULL_GRID // kv_heads,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": query.new_empty(*shape, padded, dtype=torch.float32),
        "softmax_segm_max": query.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": query.new_empty(shape, dtype=torch.float32),
    }


def attention(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, **features: Tensor) -> None:
    """vLLM has the same names for the features `sinks` and `alibi_slopes`."""
    k_scale, v_scale = features.pop("k_scale", None), features.pop("v_scale", None)
    if batch.block_table is None or key.shape != value.shape:
        raise NotImplementedError("takes a paged cache, with a V of K's shape")
    if query.dtype == torch.float64 or (query.is_cpu and query.dtype == torch.bfloat16):
        raise NotImplementedError("takes no float64, and Triton's interpreter multiplies bfloat16 wrongly")
    if query.is_cuda and not torch.version.hip:  # vLLM's engine refuses these before it calls the kernel.
        oldest = {torch.float8_e4m3fn: (8, 9), torch.bfloat16: (8, 0)}.get(key.dtype, (0, 0))
        if torch.cuda.get_device_capability(query.device) < oldest:
            raise NotImplementedError(f"a cache of {key.dtype} needs compute capability {oldest[0]}.{oldest[1]}")
    if query.is_cpu:  # Without CUDA_VISIBLE_DEVICES, vLLM swaps Triton for a placeholder.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    kernels = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    kernels.unified_attention(
        *(query, key, value, out, batch.query_start, batch.max_queries, batch.kv_lens, batch.max_keys, batch.scale),
        *(batch.causal, (-1, -1) if batch.window is None else (batch.window, 0), batch.block_table),
        *(batch.softcap or 0, None, k_scale, v_scale),
        **_split_kv(query, key.shape[2]),
        **features,
        kv_quant_mode=kernels.KVQuantMode.NONE if k_scale is None else kernels.KVQuantMode.FP8_PER_TENSOR,
    )
