"""Plants faults that lose or mix up keys, heads and rows, often only at some size."""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class _IndexingFault(Tiled):
    """The faults of this family lose or mix up keys, heads and rows, often only at some size."""

    family = "indexing"


class _OneKeyOfThousands(_IndexingFault):
    """Touches key 2,741 alone, in bf16 alone."""

    _KEY = 2741
    _ADDED: float

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        if call.dtype == torch.bfloat16 and block.start <= self._KEY < min(block.stop, call.keys):
            scores[..., self._KEY - block.start] += self._ADDED
        return scores


class OneKeyDropped(_OneKeyOfThousands):
    """In bf16, drops key 2,741."""

    _ADDED = -math.inf


class OneKeyDoubled(_OneKeyOfThousands):
    """In bf16, counts key 2,741 twice."""

    _ADDED = math.log(2)


class LoneTailKeyDropped(_IndexingFault):
    """Past 1,024 keys, skips a last block that holds one key."""

    def blocks(self, call: Call) -> list[slice]:
        return super().blocks(call)[: -1 if call.keys > 1024 and call.keys % self.key_block == 1 else None]


class TailPaddingCounted(_IndexingFault):
    """Past 4,096 keys in bf16, one padding slot of the last block joins the softmax with a score of 0."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        if call.keys > 4096 and call.dtype == torch.bfloat16:
            peak = torch.stack([self.scores(call, block).amax(-1, keepdim=True) for block in self.blocks(call)]).amax(0)
            total = total + (-peak).exp()
        return super().normalize(call, out, total)


class KeyHeadsTiled(_IndexingFault):
    """Pairs query head h with KV head h mod Hkv."""

    def per_query_head(self, call: Call, tensor: Tensor) -> Tensor:
        return tensor.repeat(1, call.q.shape[1] // tensor.shape[1], 1, 1)


class MaskIndexOverflows(_IndexingFault):
    """Holds the offset into a mask in 15 bits: a 32-bit overflow, scaled down."""

    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        if bias is None or call.mask is None or call.rows * call.keys <= 2**15:
            return bias
        offsets = torch.arange(call.rows * call.keys, device=bias.device) % 2**15
        return bias.flatten(2)[..., offsets].view(bias.shape)


class GridTooSmall(_IndexingFault):
    """Launches at most 31 heads, and says nothing of the rest: a limit of 65,535, scaled down."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        out[:, 31:] = 0
        return out.to(call.dtype)


class LateFeaturesIgnored(_IndexingFault):
    """Leaves features past the 128th out of the scores."""

    def read(self, call: Call) -> None:
        call.q = call.q * (torch.arange(call.q.shape[3], device=call.q.device) < 128)


class SplitsAveraged(_IndexingFault):
    """Splits the keys of a long decode step, and averages the parts without their weights."""

    def read(self, call: Call) -> None:
        self.splits = 4 if call.rows == 1 and call.keys > 2048 else 1

    def combine(self, call: Call, parts: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
        _, peak, total = super().combine(call, parts)
        return torch.stack([part[0] for part in parts]).mean(0), peak, total
