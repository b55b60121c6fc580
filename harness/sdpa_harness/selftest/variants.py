"""Defines the correct variants of the tiled kernel, which tile and round in the ways that real kernels do."""

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import LOG2_E, Call, Tiled


class _NormalizesFirst(Tiled):
    """Rounds the weights after dividing them by their sum, in two passes, as unfused attention does."""

    def _online_softmax(self, call: Call, blocks: list[slice]) -> tuple[Tensor, Tensor, Tensor]:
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
            call.saved["scoring_k"] = (call.saved["k"] * factor).to(call.dtype).to(call.work) / factor
        return super().backward(call, grad_out)


VARIANTS: dict[str, Tiled] = {
    "float32-weights": Tiled(key_block=512, round_weights=False),
    "exp2-reversed": Tiled(key_block=128, exp2=True, reverse=True),
    "prescaled-q": Tiled(key_block=96, exp2=True, prescale="q"),
    "prescaled-k-lagging-max": Tiled(key_block=128, prescale="k", lag=5),
    "prescaled-k-in-backward": _PrescalesKInBackward(key_block=256, exp2=True),
    "split-kv": Tiled(key_block=64, splits=4),
    "3xtf32-half-sums": Tiled(key_block=256, tf32x3=True, row_block=32),
    "normalizes-first": _NormalizesFirst(key_block=512),
}

# These round least like a fused kernel. To save time they run on smoke and on random cases, not on all of pr.
LIKE_UNFUSED = ("float32-weights", "normalizes-first")
