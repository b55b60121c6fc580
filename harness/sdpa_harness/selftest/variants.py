"""Defines the correct variants of the tiled kernel, which tile and round in the ways that real kernels do."""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.features import WithFeatures
from sdpa_harness.selftest.tiled import LOG2_E, Call, Part, Tiled, tf32, truncated_for


class FlushesFp16(Tiled):
    """Its products read fp16 subnormals as 0, as the matrix units of AMD's MI200 do."""

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        least = torch.finfo(torch.float16).tiny if call.dtype == torch.float16 else 0
        return left.masked_fill(left.abs() < least, 0) @ right.masked_fill(right.abs() < least, 0)


class TruncatesBf16(Tiled):
    """Converts to bf16 by dropping bits, as Composable Kernel does."""

    def downcast(self, call: Call, tensor: Tensor) -> Tensor:
        return truncated_for(call.dtype, tensor).to(call.dtype)


class Unfused(Tiled):
    """Computes attention as a model's eager code does: scores in the inputs' dtype, and gradients from autograd."""

    def apply(self, call: Call) -> Tensor:
        self.validate(call)
        k, v = (self.per_query_head(call, each) for each in (call.k, call.v))
        scores = call.q @ k.mT * call.scale
        if (bias := self.bias(call)) is not None:
            is_wider = call.mask is not None and call.mask.dtype == torch.float32
            scores = scores + (bias if is_wider else bias.to(call.dtype))
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return (weights * self.keep(call) if call.dropout else weights).to(call.dtype) @ v


class _ThreeTf32Products(Tiled):
    """Builds a float32 product from three TF32 ones, as CUTLASS's OpMultiplyAddFastF32 does.

    The high parts are truncated, so the omitted product of the low parts has the sign of the whole. That makes a
    product too small by 2^-24 of itself on average.
    """

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        if call.dtype != torch.float32:
            return left @ right
        (left_high, left_low), (right_high, right_low) = map(self._split, (left, right))
        return left_low @ right_high + left_high @ right_low + left_high @ right_high

    @staticmethod
    def _split(tensor: Tensor) -> tuple[Tensor, Tensor]:
        high = tf32(tensor)
        # CUTLASS adds half of the last place before it truncates the low part, which rounds that to nearest.
        return high, tf32(((tensor - high).view(torch.int32) + 2**12).view(torch.float32))


class _NormalizesFirst(Tiled):
    """Rounds the weights after dividing them by their sum, in two passes, as unfused attention does."""

    def _online_softmax(self, call: Call, blocks: list[slice]) -> Part:
        scores = self.scores(call, slice(None))
        peak = scores.amax(-1, keepdim=True)
        weights = self.exp(scores - peak.masked_fill(peak == -torch.inf, 0))
        total = weights.sum(-1, keepdim=True)
        weights = self.normalize(call, weights, total) * call.saved.get("keep", 1)
        return self.rounded(call, weights) @ call.saved["v"], peak, total


class _PrescalesKInBackward(Tiled):
    """Only the backward scales K in the inputs' dtype, so its scores differ from the forward's."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        factor = call.scale * LOG2_E
        if factor:
            call.saved["scoring_k"] = (call.saved["k"] * factor).to(call.dtype).to(call.acc_dtype) / factor
        return super().backward(call, grad_out)


class _RoundsAlibi(WithFeatures):
    """Builds ALiBi as a mask in the inputs' dtype, as models do for SDPA."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return super().alibi(call, slopes).to(call.dtype).to(call.acc_dtype)


class _AlibiByKey(WithFeatures):
    """Under a causal mask it adds slope * key, which differs from ALiBi only by a constant in each row."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        if not call.causal or call.features.get("sinks") is not None or call.features["return_lse"]:
            return super().alibi(call, slopes)
        return slopes[:, None, None].to(call.acc_dtype) * torch.arange(call.keys, device=slopes.device)


VARIANTS: dict[str, Tiled] = {
    "float32-weights": Tiled(key_block=512, round_weights=False),
    "exp2-reversed": Tiled(key_block=128, exp2=True, reverse=True),
    "prescaled-q": Tiled(key_block=96, exp2=True, prescale="q"),
    "prescaled-k-lagging-max": Tiled(key_block=128, prescale="k", lag=5),
    "prescaled-k-in-backward": _PrescalesKInBackward(key_block=256, exp2=True),
    "split-kv": Tiled(key_block=64, splits=4),
    "3xtf32-half-sums": _ThreeTf32Products(key_block=256, row_block=32, rounds_dropout=True),
    "normalizes-first": _NormalizesFirst(key_block=512),
    "flushes-fp16": FlushesFp16(key_block=128, exp2=True),
    "truncates-bf16": TruncatesBf16(key_block=128, splits=2),
    "unfused": Unfused(),
}

FEATURE_VARIANTS: dict[str, Tiled] = {
    "features-split-kv": WithFeatures(key_block=64, splits=4, bottom_right=True),
    "features-exp2-prescaled-q": _AlibiByKey(key_block=128, exp2=True, prescale="q"),
    "features-rounded-bias": _RoundsAlibi(key_block=256, prescale="k", row_block=32, rounds_before_sinks=True),
}

# These variants round least like a typical fused kernel. To save time, they run on the small suite `smoke` and on
# random cases, but not on the rest of the suite `pr`.
NOT_RUN_ON_PR = ("float32-weights", "normalizes-first", "flushes-fp16", "truncates-bf16", "unfused")
