"""Implements a tiled attention kernel: online softmax over blocks of keys, and a backward that rebuilds the weights.

The fields choose among correct ways to tile and round. Each step is a method, so that a subclass can replace it with a
buggy version. For each row, `peak` is the largest score so far, and `total` is the sum of exp(score - peak).
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
KEY_BLOCK = 128  # The kernels with planted faults use blocks of this many keys.

Part = tuple[Tensor, Tensor, Tensor]  # These are the output, the peak and the total over a range of keys.


class Call:
    """The arguments of one SDPA call, which a planted fault may replace, and what its forward has saved."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        self.q, self.k, self.v, self.mask = query, key, value, attn_mask
        self.dropout, self.causal = dropout_p, is_causal
        self.scale: float = query.shape[-1] ** -0.5 if scale is None else scale
        self.dtype, self.rows = query.dtype, query.shape[2]
        self.acc_dtype = torch.promote_types(query.dtype, torch.float32)  # The kernel computes in this dtype.
        self.features: dict[str, Any] = {}  # These are the keywords that SDPA lacks.
        self.saved: dict[str, Tensor] = {}  # The forward saves these for the backward.

    @property
    def keys(self) -> int:
        return self.k.shape[2]

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.keys)


@dataclass(eq=False)
class Tiled:
    key_block: int = 64
    row_block: int | None = None  # The backward adds up dK and dV in the inputs' dtype, this many rows at a time.
    reverse: bool = False
    exp2: bool = False
    round_weights: bool = True  # P and dS are rounded to the inputs' dtype before their products.
    prescale: str = ""  # If it is "q" or "k", that tensor is scaled beforehand, in the inputs' dtype.
    splits: int = 1  # More than 1 gives split-KV, with partial outputs in the inputs' dtype.
    rounds_dropout: bool = False  # Dropout rounds the weights and its factor, like CUDA's efficient attention.
    lag: float = 0.0  # The running maximum may fall this far behind before the sums are rescaled.

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        return self.apply(Call(*args, **options))

    def apply(self, call: Call) -> Tensor:
        tensors = (call.q, call.k, call.v, call.mask, call.features.get("sinks"))
        out: Tensor = _Autograd.apply(self, call, *tensors)  # type: ignore[no-untyped-call]
        return out

    @property
    def base(self) -> float:
        """Scores are multiplied by this, so that exp2 can stand in for exp."""
        return LOG2_E if self.exp2 else 1.0

    def validate(self, call: Call) -> None:
        if call.keys != call.v.shape[2] or not call.k.shape[1]:
            raise ValueError("K and V need the same length, and at least one head")
        if call.causal and call.mask is not None:
            raise ValueError("is_causal takes no mask")

    def read(self, call: Call) -> None:
        """Does nothing. Planted faults override this to misread the arguments."""

    def per_query_head(self, call: Call, tensor: Tensor) -> Tensor:
        group = call.q.shape[1] // tensor.shape[1]
        return tensor if group == 1 else tensor.repeat_interleave(group, dim=1)

    def per_kv_head(self, call: Call, gradient: Tensor) -> Tensor:
        return torch.unflatten(self.downcast(call, gradient), 1, (call.k.shape[1], -1)).sum(2)

    def causal_offset(self, call: Call) -> int:
        return 0

    def bias(self, call: Call) -> Tensor | None:
        mask = call.mask
        if call.causal:
            mask = call.q.new_ones(call.rows, call.keys, dtype=torch.bool).tril(self.causal_offset(call))
        if mask is None:
            return None
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=call.acc_dtype).masked_fill(~mask, -math.inf)
        return mask.to(call.acc_dtype).expand(call.score_shape)

    def keep(self, call: Call) -> Tensor:
        """Returns dropout's factor for each weight: 0 or 1 / (1 - p)."""
        return (torch.rand(call.score_shape, device=call.q.device) >= call.dropout).to(call.acc_dtype) / (
            1 - call.dropout
        )

    def blocks(self, call: Call) -> list[slice]:
        blocks = [slice(start, start + self.key_block) for start in range(0, call.keys, self.key_block)]
        return blocks[::-1] if self.reverse else blocks

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def scores(self, call: Call, block: slice) -> Tensor:
        saved = call.saved
        scores = self.product(call, saved["scoring_q"], saved["scoring_k"][:, :, block].mT)
        if not self.prescale:
            scores *= call.scale * self.base
        return scores + self.base * saved["bias"][..., block] if "bias" in saved else scores

    def exp(self, exponent: Tensor) -> Tensor:
        return exponent.exp2() if self.exp2 else exponent.exp()

    def downcast(self, call: Call, tensor: Tensor) -> Tensor:
        """Converts to the inputs' dtype."""
        return tensor.to(call.dtype)

    def rounded(self, call: Call, weights: Tensor) -> Tensor:
        return self.downcast(call, weights).to(call.acc_dtype) if self.round_weights else weights

    def dropped(self, call: Call, weights: Tensor, block: slice) -> Tensor:
        """Returns the weights as they go into a product: after dropout, and rounded."""
        if not call.dropout:
            return self.rounded(call, weights)
        keep = call.saved["keep"][..., block]
        if self.rounds_dropout:
            weights, keep = self.rounded(call, weights), self.rounded(call, keep)
        return self.rounded(call, weights * keep)

    def initial_row_max(self, call: Call) -> float:
        return -math.inf

    def accumulate(self, call: Call, running: Tensor, decay: Tensor, addend: Tensor) -> Tensor:
        return running * decay + addend

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        return out / total.masked_fill(total == 0, 1)

    def store(self, call: Call, out: Tensor) -> Tensor:
        return self.downcast(call, out)

    def forward(self, call: Call) -> Tensor:
        self.validate(call)
        self.read(call)
        self._load(call)
        blocks = self.blocks(call)
        step = -(-len(blocks) // self.splits)
        parts = [self._online_softmax(call, blocks[start : start + step]) for start in range(0, len(blocks), step)]
        out, peak, total = self.merged(call, parts)
        out = self.store(call, out)
        # The maximum and the sum are saved separately: in a log-sum-exp, a mask of -1e9 would round the sum away.
        call.saved |= {"out": out.detach(), "peak": _finite(peak), "total": total.masked_fill(total == 0, 1)}
        return out

    def merged(self, call: Call, parts: list[Part]) -> Part:
        return parts[0] if len(parts) == 1 else self.combine(call, parts)

    def combine(self, call: Call, parts: list[Part]) -> Part:
        outs, peaks, totals = map(torch.stack, zip(*parts, strict=True))
        peak = peaks.amax(0)
        shares = totals * self.exp(peaks - _finite(peak))
        total = shares.sum(0)
        return self.normalize(call, (self.downcast(call, outs) * shares).sum(0), total), peak, total

    def _load(self, call: Call) -> None:
        loaded = {name: self.per_query_head(call, getattr(call, name)).to(call.acc_dtype) for name in "qkv"}
        call.saved |= {**loaded, "scoring_q": loaded["q"], "scoring_k": loaded["k"]}
        if self.prescale:
            scaled = loaded[self.prescale] * (call.scale * self.base)
            call.saved[f"scoring_{self.prescale}"] = scaled.to(call.dtype).to(call.acc_dtype)
        if (bias := self.bias(call)) is not None:
            call.saved["bias"] = bias
        if call.dropout:
            call.saved["keep"] = self.keep(call)

    def _online_softmax(self, call: Call, blocks: list[slice]) -> Part:
        v = call.saved["v"]
        peak = v.new_full((*call.q.shape[:3], 1), self.initial_row_max(call))
        out = total = torch.zeros_like(peak)
        for block in blocks:
            scores = self.scores(call, block)
            new_peak = peak.maximum(scores.amax(-1, keepdim=True))
            if self.lag:
                new_peak = torch.where(new_peak - peak < self.lag, peak, new_peak)
            shift = _finite(new_peak)
            weights, decay, peak = self.exp(scores - shift), self.exp(peak - shift), new_peak
            total = self.accumulate(call, total, decay, weights.sum(-1, keepdim=True))
            addend = self.product(call, self.dropped(call, weights, block), v[:, :, block])
            out = self.accumulate(call, out, decay, addend)
        return self.normalize(call, out, total), peak, total

    def delta(self, call: Call, grad_out: Tensor) -> Tensor:
        return (grad_out * call.saved["out"]).sum(-1, keepdim=True)

    def logits_gradient(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        """Returns the gradient of the scaled products, given that of the scores. Only a softcap changes it."""
        return ds

    def dq_of_block(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        return self.product(call, ds, call.saved["k"][:, :, block])

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        saved, grad_out = call.saved, grad_out.to(call.acc_dtype)
        delta = self.delta(call, grad_out)
        dq, dk, dv = (torch.zeros(saved[name].shape, dtype=call.acc_dtype, device=grad_out.device) for name in "qkv")
        learns_mask = call.mask is not None and call.mask.requires_grad
        dbias = grad_out.new_zeros(call.score_shape if learns_mask else 0)
        for block in self.blocks(call):
            keep = saved["keep"][..., block] if call.dropout else 1
            weights = self.exp(self.scores(call, block) - saved["peak"]) / saved["total"]
            dp = self.product(call, grad_out, saved["v"][:, :, block].mT) * keep
            ds = self.rounded(call, weights * (dp - delta))
            dlogits = self.logits_gradient(call, ds, block)
            dq += self.dq_of_block(call, dlogits, block)
            dk[:, :, block] = self._sum_over_rows(call, dlogits, saved["q"], call.scale)
            dv[:, :, block] = self._sum_over_rows(call, self.dropped(call, weights, block), grad_out, 1)
            if learns_mask:
                dbias[..., block] = ds
        gradients = {
            "q": self.downcast(call, call.scale * dq),
            "k": self.per_kv_head(call, dk),
            "v": self.per_kv_head(call, dv),
        }
        if call.mask is not None and learns_mask:
            gradients["mask"] = dbias.sum_to_size(call.mask.shape).to(call.mask.dtype)
        return gradients

    def _sum_over_rows(self, call: Call, left: Tensor, right: Tensor, scale: float) -> Tensor:
        step, total = self.row_block or call.rows, left.new_zeros(())
        for start in range(0, call.rows, step):
            rows = slice(start, start + step)
            total = self.downcast(call, total + scale * self.product(call, left[:, :, rows].mT, right[:, :, rows]))
        return total


def tf32(tensor: Tensor) -> Tensor:
    """Truncates to 10 bits of mantissa, as tensor cores do when they read float32."""
    return (tensor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def truncated_for(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Rounds float32 toward zero to the bits of bf16, if that is the dtype. Otherwise the tensor is unchanged."""
    if dtype == torch.bfloat16 and tensor.dtype == torch.float32:
        return (tensor.contiguous().view(torch.int32) & -(2**16)).view(torch.float32)
    return tensor


def _finite(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -math.inf, 0)


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Tiled, call: Call, *tensors: Tensor | None) -> Tensor:
        ctx.kernel, ctx.call = kernel, call
        return kernel.forward(call)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernel.backward(ctx.call, grad_out)
        return None, None, *map(gradients.get, ("q", "k", "v", "mask", "sinks"))
