"""A Triton kernel with a window, a softcap, sinks and a log-sum-exp.

sdpa-harness run --suite features --backend triton_features:attention
"""

import torch
import triton
import triton.language as tl

from sdpa_harness import supports

BLOCK = 64
NO_BOUND = 2**30


@triton.jit
def _rows(base, strides, item, head, rows, features):
    return base + item * strides[0] + head * strides[1] + rows[:, None] * strides[2] + features[None, :] * strides[3]


@triton.jit
def _forward(
    q_ptr, k_ptr, v_ptr, out_ptr, q_strides, k_strides, v_strides, out_strides, sinks_ptr, lse_ptr,
    q_len, kv_len, group, scale, softcap, left, right, dim: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    item, head, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * block
    rows, features, offset = first_row + tl.arange(0, block), tl.arange(0, dim), kv_len - q_len
    q = tl.load(_rows(q_ptr, q_strides, item, head, rows, features), rows[:, None] < q_len, 0.0)
    # The sink is the first score of every row. It has no value, so it adds to the sum alone.
    peak = tl.zeros([block], tl.float32) + tl.load(sinks_ptr + head)
    total, out = tl.where(peak > float("-inf"), 1.0, 0.0), tl.zeros([block, dim], tl.float32)
    first_key, end = tl.maximum(first_row + offset - left, 0), tl.minimum(first_row + block + offset + right, kv_len)
    for start in range(first_key // block * block, end, block):
        keys = start + tl.arange(0, block)
        k = tl.load(_rows(k_ptr, k_strides, item, head // group, keys, features), keys[:, None] < kv_len, 0.0)
        v = tl.load(_rows(v_ptr, v_strides, item, head // group, keys, features), keys[:, None] < kv_len, 0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        if softcap > 0:  # This form of tanh cannot overflow into NaN.
            scores = softcap * (2 / (1 + tl.exp(-2 * scores / softcap)) - 1)
        ahead = keys[None, :] - rows[:, None] - offset
        scores = tl.where((keys[None, :] < kv_len) & (ahead >= -left) & (ahead <= right), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # A row may have seen no key yet.
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak
    total = tl.where(total == 0, 1.0, total)
    tl.store(_rows(out_ptr, out_strides, item, head, rows, features), out / total[:, None], rows[:, None] < q_len)
    tl.store(lse_ptr + (item * tl.num_programs(1) + head) * q_len + rows, peak + tl.log(total), rows < q_len)


@supports(
    dtypes=["fp16", "bf16"],
    head_dims=[64, 128],
    equal_head_dims=True,
    causal="bottom_right",
    gradients=False,
    unusual_calls=False,
)
def attention(
    query, key, value, is_causal=False, scale=None, enable_gqa=False, *,
    window_size=(-1, -1), softcap=0.0, sinks=None, return_lse=False,
):  # fmt: skip
    batch, heads, q_len, dim = query.shape
    tensors = (query, key, value, query.new_empty(query.shape))
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32)
    sinks = lse.new_full((heads,), -torch.inf) if sinks is None else sinks
    left, right = (NO_BOUND if side < 0 else side for side in window_size)
    _forward[batch, heads, triton.cdiv(q_len, BLOCK)](
        *tensors, *(each.stride() for each in tensors), sinks, lse, q_len, key.shape[2], heads // key.shape[1],
        dim**-0.5 if scale is None else scale, softcap, left, 0 if is_causal else right, dim, BLOCK,
    )  # fmt: skip
    return (tensors[-1], lse) if return_lse else tensors[-1]
