"""Kernels with features, written from the manual alone, as a user would write them."""

import torch

from sdpa_harness import supports


def plain(bottom_right):
    def attention(
        query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, *,
        window_size=(-1, -1), softcap=0.0, alibi_slopes=None, sinks=None, return_lse=False,
    ):  # fmt: skip
        work, rows, keys = torch.promote_types(query.dtype, torch.float32), query.shape[2], key.shape[2]
        k, v = (each.to(work).repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        scores = query.to(work) @ k.mT * (query.shape[3] ** -0.5 if scale is None else scale)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows) * bottom_right
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * ahead.abs()
        left, right = (torch.inf if side < 0 else side for side in window_size)
        visible = (ahead >= -left) & (ahead <= (0 if is_causal else right))
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            visible = visible & attn_mask
        elif attn_mask is not None:
            scores, visible = scores + attn_mask, visible & ~attn_mask.isinf()
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        empty = scores.isinf().all(-1, keepdim=True)
        out = (scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., :keys] @ v).to(query.dtype)
        return (out, scores.logsumexp(-1).float()) if return_lse else out

    return supports(causal="bottom_right" if bottom_right else "top_left", unusual_calls=False)(attention)


top_left, bottom_right = plain(False), plain(True)


@supports(dtypes=["fp16"], head_dims=[64, 128])
def half_only(query, key, value, **options):
    assert query.dtype == torch.float16
    assert {query.shape[-1], value.shape[-1]} <= {64, 128}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    features = {"window_size": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    tensors = (each.transpose(1, 2) for each in (q, k, v))
    return bottom_right(*tensors, is_causal=causal, scale=softmax_scale, **features).transpose(1, 2)
