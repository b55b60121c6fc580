"""A forward-only Triton kernel, as someone would bring it to the harness. Without a GPU it is interpreted."""

import triton
import triton.language as tl

from sdpa_harness import supports

BLOCK = 64


@triton.jit
def _rows(base, strides, item, head, rows, features):
    return base + item * strides[0] + head * strides[1] + rows[:, None] * strides[2] + features[None, :] * strides[3]


@triton.jit
def _forward(
    q_ptr, k_ptr, v_ptr, out_ptr, q_strides, k_strides, v_strides, out_strides, q_len, kv_len, scale,
    causal: tl.constexpr, dim: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    item, head = tl.program_id(0), tl.program_id(1)
    rows, features = tl.program_id(2) * block + tl.arange(0, block), tl.arange(0, dim)
    q = tl.load(_rows(q_ptr, q_strides, item, head, rows, features), rows[:, None] < q_len, 0.0)
    peak = tl.full([block], float("-inf"), tl.float32)
    total, out = tl.zeros([block], tl.float32), tl.zeros([block, dim], tl.float32)
    for start in range(0, kv_len, block):
        keys = start + tl.arange(0, block)
        k = tl.load(_rows(k_ptr, k_strides, item, head, keys, features), keys[:, None] < kv_len, 0.0)
        v = tl.load(_rows(v_ptr, v_strides, item, head, keys, features), keys[:, None] < kv_len, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] < kv_len, scores, float("-inf"))
        if causal:
            scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak
    tl.store(_rows(out_ptr, out_strides, item, head, rows, features), out / total[:, None], rows[:, None] < q_len)


@supports(dtypes=["fp16", "bf16", "fp32"], head_dims=[16, 32, 64, 128], equal_head_dims=True)
def attention(query, key, value, is_causal=False, scale=None):
    batch, heads, q_len, dim = query.shape
    tensors = (query, key, value, query.new_empty(query.shape))
    scale = dim**-0.5 if scale is None else scale
    grid = (batch, heads, triton.cdiv(q_len, BLOCK))
    _forward[grid](*tensors, *(each.stride() for each in tensors), q_len, key.shape[2], scale, is_causal, dim, BLOCK)
    return tensors[-1]
