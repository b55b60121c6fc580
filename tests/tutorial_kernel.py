"""A kernel in the style of Triton's tutorial. It asks about its GPU, tunes itself, and needs whole tiles of 128."""

import torch
import triton
import triton.language as tl

TARGET = triton.runtime.driver.active.get_current_target()
STAGES = 3 if TARGET.backend == "cuda" and torch.cuda.get_device_capability()[0] >= 8 else 1
CONFIGS = [triton.Config({"ROWS": 128, "KEYS": keys}, num_stages=STAGES) for keys in (128, 64, 32)]
LOG2_E: tl.constexpr = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(base, head, length, first, ROWS: tl.constexpr, DIM: tl.constexpr):
    return base + (head * length + first + tl.arange(0, ROWS))[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _scores(q, k, first_row, first_key, scale, CAUSAL: tl.constexpr):
    scores = tl.dot(q, tl.trans(k)) * (scale * LOG2_E)
    if CAUSAL:
        is_visible = first_row + tl.arange(0, q.shape[0])[:, None] >= first_key + tl.arange(0, k.shape[0])[None, :]
        scores = tl.where(is_visible, scores, float("-inf"))
    return scores


@triton.autotune(CONFIGS, key=["length", "DIM"])
@triton.jit
def _forward(
    Q, K, V, Out, Lse, length, scale, DIM: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    tl.static_assert(KEYS <= 2 * DIM)
    first, head = tl.program_id(0) * ROWS, tl.program_id(1)
    q = tl.load(_tile(Q, head, length, first, ROWS, DIM))
    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DIM], tl.float32)
    for key in range(0, first + ROWS if CAUSAL else length, KEYS):
        scores = _scores(q, tl.load(_tile(K, head, length, key, KEYS, DIM)), first, key, scale, CAUSAL)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.math.exp2(scores - new_peak[:, None]), tl.math.exp2(peak - new_peak)
        out = tl.dot(weights.to(q.dtype), tl.load(_tile(V, head, length, key, KEYS, DIM)), out * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(_tile(Out, head, length, first, ROWS, DIM), (out / total[:, None]).to(q.dtype))
    tl.store(Lse + head * length + first + tl.arange(0, ROWS), peak + tl.math.log2(total))


@triton.jit
def _backward(Q, K, V, Out, Lse, DOut, DQ, DK, DV, length, scale, DIM: tl.constexpr, CAUSAL: tl.constexpr):
    key, head = tl.program_id(0) * 128, tl.program_id(1)
    k, v = tl.load(_tile(K, head, length, key, 128, DIM)), tl.load(_tile(V, head, length, key, 128, DIM))
    dk, dv = tl.zeros([128, DIM], tl.float32), tl.zeros([128, DIM], tl.float32)
    for first in range(key if CAUSAL else 0, length, 128):
        q, do = tl.load(_tile(Q, head, length, first, 128, DIM)), tl.load(_tile(DOut, head, length, first, 128, DIM))
        delta = tl.sum(tl.load(_tile(Out, head, length, first, 128, DIM)).to(tl.float32) * do, 1)
        lse = tl.load(Lse + head * length + first + tl.arange(0, 128))
        weights = tl.math.exp2(_scores(q, k, first, key, scale, CAUSAL) - lse[:, None])
        ds = (weights * (tl.dot(do, tl.trans(v)) - delta[:, None])).to(q.dtype)
        dv += tl.dot(tl.trans(weights.to(q.dtype)), do)
        dk += tl.dot(tl.trans(ds), q)
        tl.atomic_add(_tile(DQ, head, length, first, 128, DIM), tl.dot(ds, k) * scale)
    tl.store(_tile(DK, head, length, key, 128, DIM), (dk * scale).to(k.dtype))
    tl.store(_tile(DV, head, length, key, 128, DIM), dv.to(v.dtype))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale):
        assert q.is_cuda
        assert q.dtype in (torch.float16, torch.bfloat16)
        assert q.shape == k.shape == v.shape
        batch, heads, length, dim = q.shape
        assert dim in (16, 32, 64, 128)
        out, lse = torch.empty_like(q), torch.empty(batch, heads, length, device="cuda")
        with torch.cuda.device(q.device):
            _forward[lambda meta: (triton.cdiv(length, meta["ROWS"]), batch * heads)](
                q, k, v, out, lse, length, sm_scale, dim, causal
            )
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = (length, sm_scale, dim, causal)
        return out

    @staticmethod
    def backward(ctx, grad_out):
        assert grad_out.is_contiguous()
        q, k, v, *_ = ctx.saved_tensors
        dq, dk, dv = torch.zeros(q.shape, device="cuda"), torch.empty_like(k), torch.empty_like(v)
        _backward[q.shape[2] // 128, q.shape[0] * q.shape[1]](*ctx.saved_tensors, grad_out, dq, dk, dv, *ctx.options)
        return dq.to(q.dtype), dk, dv, None, None


attention = _Attention.apply
