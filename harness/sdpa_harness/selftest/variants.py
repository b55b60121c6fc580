"""The correct variants: the ways in which real kernels tile and round."""

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class _NormalizesFirst(Tiled):
    """Two passes: the weights are rounded after the division by their sum, as in unfused attention."""

    def _online_softmax(self, call: Call, blocks: list[slice]) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.scores(call, slice(None))
        peak = scores.amax(-1, keepdim=True)
        weights = self.exp(scores - peak.masked_fill(peak == -torch.inf, 0))
        total = weights.sum(-1, keepdim=True)
        weights = self.normalize(call, weights, total) * call.saved.get("keep", 1)
        return self.rounded(call, weights) @ call.saved["v"], peak, total


VARIANTS: dict[str, Tiled] = {
    "float32-weights": Tiled(key_block=512, round_weights=False),
    "exp2-reversed": Tiled(key_block=128, exp2=True, reverse=True),
    "prescaled-q": Tiled(key_block=96, exp2=True, prescale="q"),
    "prescaled-k-lagging-max": Tiled(key_block=128, prescale="k", lag=5),
    "split-kv": Tiled(key_block=64, splits=4),
    "3xtf32-half-sums": Tiled(key_block=256, tf32x3=True, row_block=32),
    "normalizes-first": _NormalizesFirst(key_block=512),
}
