"""Fused attention on CPU tensors of (batch, heads, tokens, features), rounded where flash attention rounds."""

import math
import random
from dataclasses import dataclass

import torch

_LOG2_E = torch.tensor(math.log2(math.e))
_KEY_BLOCK = 64


@dataclass
class Attention:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float | None = None
    bias: torch.Tensor | None = None
    diagonal: int | None = None  # Row i sees no key beyond i + diagonal,
    window: int | None = None  # and at most so many before that one.
    dropout: float = 0.0
    seed: int = 0
    base_two: bool = False  # Whether the biased scores are multiplied by log2(e), which takes finfo.min to -inf.

    def __post_init__(self):
        self.scale = self.q.shape[-1] ** -0.5 if self.scale is None else self.scale
        self._group = self.q.shape[1] // self.k.shape[1]
        self._k, self._v = (each.float().repeat_interleave(self._group, 1) for each in (self.k, self.v))

    def forward(self):
        """The output and the log-sum-exp of each row."""
        scores = self._scores() * _LOG2_E if self.base_two else self._scores()
        peak = scores.amax(-1, keepdim=True)
        peak = peak.masked_fill(peak == -math.inf, 0)
        weights = (scores - peak).exp2() if self.base_two else (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        total = total.masked_fill(total == 0, 1)
        out = self._rounded(weights * self._kept(weights.shape)) @ self._v / total / (1 - self.dropout)
        return out, ((peak / _LOG2_E if self.base_two else peak) + total.log())[..., 0]

    def backward(self, grad_out, out, lse):
        """The gradients of Q, K, V and the bias, from weights that are rebuilt from the log-sum-exp."""
        grad_out = grad_out.float()
        weights = (self._scores() - lse[..., None]).exp()
        kept = self._kept(weights.shape) / (1 - self.dropout)
        grad_scores = weights * (grad_out @ self._v.mT * kept - (grad_out * out.float()).sum(-1, keepdim=True))
        rounded = self._rounded(grad_scores)
        blocks = list(zip(rounded.split(_KEY_BLOCK, -1), self._k.split(_KEY_BLOCK, -2), strict=True))
        random.shuffle(blocks)  # Atomic additions come in any order.
        grad_q = sum(part @ keys for part, keys in blocks) * self.scale
        grad_k = rounded.mT @ self.q.float() * self.scale
        grad_v = self._rounded(weights * kept).mT @ grad_out
        return grad_q, self._summed_over_group(grad_k), self._summed_over_group(grad_v), grad_scores

    def _scores(self):
        scores = self.q.float() @ self._k.mT * self.scale
        if self.bias is not None:
            scores = scores + self.bias.float()
        if self.diagonal is None:
            return scores
        ahead = torch.arange(self.k.shape[2]) - torch.arange(self.q.shape[2])[:, None] - self.diagonal
        hidden = ahead > 0 if self.window is None else (ahead > 0) | (ahead < -self.window)
        return scores.masked_fill(hidden, -math.inf)

    def _kept(self, shape):
        if not self.dropout:
            return 1.0
        return torch.rand(shape, generator=torch.Generator().manual_seed(self.seed)) >= self.dropout

    def _rounded(self, tensor):
        return tensor.to(self.q.dtype).float()

    def _summed_over_group(self, gradient):
        return self._rounded(gradient).unflatten(1, (-1, self._group)).sum(2)
