"""Mocks of the GPU kernels behind diffusers, transformers and flash-attn. They compute right answers on a CPU.

Each has the signature of the real function, and refuses what that refuses, in its words. The real ones are those of
FlashAttention 2.8.3, 3 and 4 on an H100, SageAttention 2.2, xformers 0.0.32 and aiter's kernels on the hub.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from sdpa_harness.libraries import flash_attn, registries
from sdpa_harness.libraries.flash_attn import flash_attention

ALL_KEYS = (-1, -1)
# These faults are read from the real kernels' source. A mock has one only on request.
CUDA_FAULTS = ("masks_before_scaling", "alibi_by_key", "left_window_bounds_the_right", "one_token_for_each_request")
SMALL_GPU_FAULTS = ("no_wide_dropout_backward",)
CK_FAULTS = ("no_softcap",)


def require(condition, message, error=RuntimeError):
    if not condition:
        raise error(message)


def require_adjacent_features(*tensors):
    require(all(each.stride(-1) == 1 for each in tensors), "Input tensor must have contiguous last dimension")


def quantized(tensor, dims, largest, rounded):
    step = tensor.abs().amax(dims, keepdim=True).clamp(min=1e-30) / largest
    return rounded(tensor / step) * step


def to_fp8(tensor):
    return tensor.to(torch.float8_e4m3fn).float()


def spans(starts):
    return [slice(*ends) for ends in itertools.pairwise(starts.tolist())]


class LowerTriangularMask:
    pass


@dataclass
class Kernels:
    faults: tuple[str, ...] = ()
    gain: float = 1.0  # Any other value makes every kernel wrong.

    def attend(self, q, k, v, scale, causal, window=ALL_KEYS, *, fill=-math.inf, **more):
        """Takes (batch, tokens, heads, features), and returns the output and the log-sum-exp.

        `more` may hold dropout, softcap, slopes, sinks, bias, and the diagonal if that is not at the bottom right.
        """
        dtype, rows, keys = q.dtype, q.shape[1], k.shape[1]
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        q, k, v = (
            each.double().repeat_interleave(q.shape[2] // each.shape[2], 2).transpose(1, 2) for each in (q, k, v)
        )
        ahead = torch.arange(keys) - torch.arange(rows)[:, None] - more.get("diagonal", keys - rows)
        left, right = (math.inf if size is None or size < 0 else size for size in window)
        hidden = (ahead < -left) | (ahead > (0 if causal else right))
        scores = q @ k.mT * scale
        if softcap := more.get("softcap"):
            scores = softcap * (scores / softcap).tanh()
        if (slopes := more.get("slopes")) is not None:
            by_key = "alibi_by_key" in self.faults and left >= keys and (causal or right == 0)
            scores = scores + slopes[..., None, None] * (torch.arange(keys) if by_key else -ahead.abs())
        if (bias := more.get("bias")) is not None:
            scores = scores + bias
        extra = -math.inf if more.get("sinks") is None else more["sinks"][:, None, None]
        if "masks_before_scaling" in self.faults and fill and not softcap:
            scores = scores.masked_fill(hidden, fill * scale)
            extra = fill * scale if keys % 64 and scale <= 0 else extra  # The last block's spare keys are masked too.
        else:
            scores = scores.masked_fill(hidden, -math.inf)
        scores = torch.cat([scores, scores.new_zeros(*scores.shape[:-1], 1) + extra], -1)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        weights = F.dropout(scores.softmax(-1).masked_fill(empty, 0)[..., :-1], more.get("dropout", 0.0))
        lse = scores.detach().logsumexp(-1).masked_fill(empty[..., 0], math.inf)
        return (self.gain * weights @ v).transpose(1, 2).to(dtype), lse.float()

    def each_request(self, attend, q, k, v, query_start, key_start, block_table=None):
        """Calls `attend(request, q, k, v)` on packed tensors. Tokens after the last request get zeros."""
        out, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), torch.zeros(q.shape[1], len(q))
        for at, (rows, keys) in enumerate(zip(spans(query_start), spans(key_start), strict=True)):
            if block_table is None:
                cache = [each[keys] for each in (k, v)]
            else:
                cache = [each[block_table[at].long()].flatten(0, 1)[: keys.stop - keys.start] for each in (k, v)]
            out[rows], lse[:, rows] = (each[0] for each in attend(at, q[None, rows], *(each[None] for each in cache)))
        return out, lse

    # FlashAttention 2

    def _fa2(self, q, k, v, dropout, scale, causal, window, softcap, slopes):
        require(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
        require(q.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")
        require(v.shape == k.shape, "v must have shape (batch_size, seqlen_k, num_heads_k, head_size)")
        require(not (softcap and dropout), "Softcapping does not support dropout for now")
        if "left_window_bounds_the_right" in self.faults:
            left, right = (-1 if size >= k.shape[1] else size for size in window)
            window = (left, k.shape[1] if right < 0 <= left else right)
        softcap = 0.0 if "no_softcap" in self.faults else softcap
        out, lse = self.attend(q, k, v, scale, causal, window, dropout=dropout, softcap=softcap, slopes=slopes)
        if "no_wide_dropout_backward" in self.faults and dropout and q.shape[-1] > 192 and out.requires_grad:
            out.register_hook(torch.zeros_like)
        return out, lse

    def fa2(
        self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=ALL_KEYS, softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        out, lse = self._fa2(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
        return (out, lse, None) if return_attn_probs else out

    def fa2_varlen(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=ALL_KEYS, softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        require(block_table is None or k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
        requests, is_plain = len(cu_seqlens_q) - 1, max(window_size) < 0 and not dropout_p and alibi_slopes is None
        if "one_token_for_each_request" in self.faults and is_plain and max_seqlen_q == 1 and q.shape[1] > k.shape[-2]:
            q = q.reshape(requests, k.shape[-2], q.shape[1] // k.shape[-2], q.shape[2]).flatten(1, 2)
            cu_seqlens_q = torch.arange(requests + 1)

        def attend(at, *tensors):
            slopes = None if alibi_slopes is None else alibi_slopes.expand(requests, -1)[at]
            return self._fa2(*tensors, dropout_p, softmax_scale, causal, window_size, softcap, slopes)

        out, lse = self.each_request(attend, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table)
        return (out, lse, None) if return_attn_probs else out

    def fa2_kvcache(
        self, q, k_cache, v_cache, *, cache_seqlens=None, block_table=None, softmax_scale=None, causal=False,
        window_size=ALL_KEYS, softcap=0.0, alibi_slopes=None, return_softmax_lse=False,
    ):  # fmt: skip
        if block_table is not None:
            require(k_cache.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
            k_cache, v_cache = (each[block_table.long()].flatten(1, 2) for each in (k_cache, v_cache))
        rows = [
            self._fa2(
                *(q[None, at], k_cache[None, at, :keys], v_cache[None, at, :keys]),
                *(0.0, softmax_scale, causal, window_size, softcap),
                None if alibi_slopes is None else alibi_slopes.expand(len(q), -1)[at],
            )
            for at, keys in enumerate(cache_seqlens.tolist())
        ]
        out, lse = map(torch.cat, zip(*rows, strict=True))
        return (out, lse) if return_softmax_lse else out

    # FlashAttention 3 and 4 have no dropout.

    def _fa3(self, q, k, v, scale, causal, window, softcap):
        require(q.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")
        require(q.shape[-1] % 8 == 0, "head_size should be a multiple of 8")
        require_adjacent_features(*[v] * (v.stride(1) == 1))  # It copies a V with any other strides.
        return self.attend(q, k, v, scale, causal, window, softcap=softcap)

    def fa3(
        self, q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=ALL_KEYS, attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        out, lse = self._fa3(q, k, v, softmax_scale, causal, window_size, softcap)
        return (out, lse) if return_attn_probs else out

    def fa3_varlen(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, window_size=ALL_KEYS, softcap=0.0, deterministic=False,
        return_attn_probs=False,
    ):  # fmt: skip
        def attend(at, *tensors):
            return self._fa3(*tensors, softmax_scale, causal, window_size, softcap)

        out, lse = self.each_request(attend, q, k, v, cu_seqlens_q, cu_seqlens_k)
        return (out, lse) if return_attn_probs else out

    def fa4(
        self, q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
        learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, return_lse=False,
    ):  # fmt: skip
        sizes = q.shape[-1], v.shape[-1]
        assert all(8 <= size <= 256 and size % 8 == 0 for size in sizes), (
            f"(head_dim, head_dim_v)={sizes} is not supported on SM90. "
            "head_dim and head_dim_v must be between 8 and 256 and divisible by 8."
        )
        return self.attend(q, k, v, softmax_scale, causal, window_size, softcap=softcap, sinks=learnable_sink)

    def fa4_varlen(
        self, q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
        softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
        deterministic=False, return_lse=False,
    ):  # fmt: skip
        def attend(at, *tensors):
            return self.fa4(*tensors, None, None, softmax_scale, causal, window_size, learnable_sink, softcap)

        return self.each_request(attend, q, k, v, cu_seqlens_q, cu_seqlens_k)

    # SageAttention, aiter and torch_xla have no backward here.

    @torch.no_grad()
    def _sage(self, q, k, v, causal, scale, *, fp8, fill=None):
        require(q.shape[-1] <= 128, f"Unsupported head_dim: {q.shape[-1]}", ValueError)
        if q.shape[-1] in (64, 128):  # It pads other head dims, which makes a copy.
            assert all(each.stride(-1) == 1 for each in (q, k, v)), "Last dim of qkv must be contiguous."
        if not (q.numel() and k.numel()):
            return torch.zeros_like(q), torch.zeros(1, q.shape[2], q.shape[1])
        smoothed = k.float() - k.mean(1, keepdim=True)
        q8, k8 = (quantized(each, (1, 3), 127, torch.round) for each in (q.float(), smoothed))
        v = quantized(v.float(), 1, 448, to_fp8) if fp8 else v.half()
        out, lse = self.attend(q8, k8, v, scale, causal, fill=fill, diagonal=0)
        return out.to(q.dtype), lse

    def sage(self, q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **options):
        """`fp8` and `fill` choose which of the package's functions it is."""
        assert (tensor_layout, return_lse) == ("NHD", False)
        return self._sage(q, k, v, is_causal, sm_scale, **options)[0]

    def sage_varlen(self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, sm_scale):
        def attend(at, *tensors):
            return self._sage(*tensors, is_causal, sm_scale, fp8=False)

        return self.each_request(attend, q, k, v, cu_seqlens_q, cu_seqlens_k)[0]

    def aiter(self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_lse=False):
        require(q.shape[-1] <= 256, "CK only supports head dimension at most 256")
        require_adjacent_features(*(q, k, v) * (q.shape[-1] % 8 == 0))  # It pads other head dims, which makes a copy.
        out, _ = self.attend(
            *(each.detach() for each in (q, k, v)), softmax_scale, causal, fill=None, dropout=dropout_p
        )
        return out + 0 * q  # An operator with no backward stays in the graph, and gives no gradient.

    def xla(self, q, k, v, causal=False, sm_scale=1.0):
        out, _ = self.attend(*(each.transpose(1, 2) for each in (q, k, v)), sm_scale, causal, fill=None, diagonal=0)
        return out.transpose(1, 2)

    def xformers(self, query, key, value, attn_bias=None, p=0.0, scale=None):
        bias, is_grouped = attn_bias if isinstance(attn_bias, torch.Tensor) else None, query.dim() == 5
        learns = any(each.requires_grad for each in (query, key, value))
        step = 16 // query.element_size()
        lacks = {
            f"dtype={query.dtype}": query.dtype == torch.float64,
            "operator does not support BMGHK format": is_grouped and learns,
            f"query.shape[-1] % {step} != 0": query.shape[-1] % step or value.shape[-1] % step,
            "query.stride(-1) > 1": query.stride(-1) > 1 or value.stride(-1) > 1,
            f"attn_bias.stride(-2) % {step} != 0": bias is not None and any(n % step for n in bias.stride()[:-1]),
            "attn_bias.stride(-1) > 1": bias is not None and bias.stride(-1) > 1,
        }
        for reason in (reason for reason, holds in lacks.items() if holds):
            raise NotImplementedError(f"No operator found for `memory_efficient_attention_forward`: {reason}")
        # It passes torch's kernel one group at a time, with the bias indexed by the group.
        require(not is_grouped or bias is None, "Bias expected in BMHK format")
        tensors = (each.flatten(2, -2) for each in (query, key, value))
        causal = isinstance(attn_bias, LowerTriangularMask)
        with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
            out, _ = self.attend(*tensors, scale, causal, fill=None, dropout=p, bias=bias, diagonal=0)
        return out.unflatten(2, query.shape[2:-1])


@functools.cache
def _let_the_operator_of_fa3_run_on_a_cpu():
    from diffusers.models.attention_dispatch import _wrapped_flash_attn_3 as operator

    operator.register_kernel("cpu")(operator._init_fn)


def behind_flash_attn(monkeypatch, kernels):
    package = SimpleNamespace(
        flash_attn_func=kernels.fa2,
        flash_attn_varlen_func=kernels.fa2_varlen,
        flash_attn_with_kvcache=kernels.fa2_kvcache,
    )
    monkeypatch.setattr(flash_attention, "_package", lambda device: package)
    for backend in flash_attn.BACKENDS:
        monkeypatch.setattr(backend, "why_unusable", lambda device: None)


def behind_the_registries(monkeypatch, kernels):
    """Puts the mocks where diffusers and transformers look for kernels, and lets their glue run on a CPU."""
    from diffusers.models import attention_dispatch as diffusers
    from transformers import modeling_flash_attention_utils as transformers

    behind_flash_attn(monkeypatch, kernels)
    monkeypatch.setattr(registries._Entry, "why_unavailable", lambda self, device: None)
    sage_fp8 = functools.partial(kernels.sage, fp8=True, fill=-5e6)
    for name, kernel in {
        "flash_attn_func": kernels.fa2,
        "flash_attn_varlen_func": kernels.fa2_varlen,
        "flash_attn_3_func": kernels.fa3,
        "flash_attn_3_varlen_func": kernels.fa3_varlen,
        "sageattn": sage_fp8,
        "sageattn_varlen": kernels.sage_varlen,
        "sageattn_qk_int8_pv_fp8_cuda": sage_fp8,
        "sageattn_qk_int8_pv_fp8_cuda_sm90": sage_fp8,
        "sageattn_qk_int8_pv_fp16_cuda": functools.partial(kernels.sage, fp8=False, fill=-5e6),
        "sageattn_qk_int8_pv_fp16_triton": functools.partial(kernels.sage, fp8=False),
        "xla_flash_attention": kernels.xla,
        "xops": SimpleNamespace(memory_efficient_attention=kernels.xformers, LowerTriangularMask=LowerTriangularMask),
        "_check_attention_backend_requirements": lambda backend: None,
        "_maybe_download_kernel_for_backend": lambda backend: None,
    }.items():
        monkeypatch.setattr(diffusers, name, kernel)
    for name, kernel in {
        "flash_hub": kernels.fa2,
        "flash_varlen_hub": kernels.fa2_varlen,
        "_flash_3_hub": kernels.fa3,
        "_flash_3_varlen_hub": kernels.fa3_varlen,
        "flash_4_hub": kernels.fa4,
        "sage_hub": sage_fp8,
        "aiter_fa2_hub": kernels.aiter,
        "aiter_sage_hub": functools.partial(kernels.sage, fp8=True),
    }.items():
        monkeypatch.setattr(diffusers._HUB_KERNELS_REGISTRY[name], "kernel_fn", kernel)
    constraints = diffusers._AttentionBackendRegistry._constraints
    for name, checks in constraints.items():
        monkeypatch.setitem(constraints, name, [each for each in checks if "cuda" not in each.__name__])
    _let_the_operator_of_fa3_run_on_a_cpu()

    functions = {
        "flash_attention_2": (kernels.fa2, kernels.fa2_varlen),
        "flash_attention_3": (kernels.fa3, kernels.fa3_varlen),
        "flash_attention_4": (kernels.fa4, kernels.fa4_varlen),
    }
    helpers = (None, transformers._pad_input, transformers._unpad_input)
    monkeypatch.setattr(transformers, "_lazy_imports", lambda name, *_, **__: (*functions[name], *helpers))
    monkeypatch.setattr(transformers, "_loaded_implementation", None)
