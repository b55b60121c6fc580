"""The arithmetic of each fused kernel, faults included, on CPU tensors of (batch, heads, tokens, features)."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

_LOG2_E = torch.tensor(math.log2(math.e))
_KEY_BLOCK = 64


@dataclass
class Attention:
    """What the three kernels have in common."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float | None = None
    bias: torch.Tensor | None = None
    diagonal: int | None = None  # Row i sees no key beyond i + diagonal,
    window: int | None = None  # and at most so many before that one.
    dropout: float = 0.0
    seed: int = 0

    def __post_init__(self):
        self.scale = max(1, self.q.shape[-1]) ** -0.5 if self.scale is None else self.scale
        self._group = self.q.shape[1] // self.k.shape[1]
        self._k, self._v = (each.float().repeat_interleave(self._group, 1) for each in (self.k, self.v))

    def forward(self):
        """The output and the log-sum-exp of each row."""
        weights, total, lse = self._softmax()
        return self._dropped(weights) @ self._v / total, lse[..., 0]

    def backward(self, grad_out, out, lse):
        """The gradients of Q, K, V and the bias, from weights that are rebuilt from the log-sum-exp."""
        grad_out = grad_out.float()
        weights = (self._scores() - lse[..., None]).exp()
        kept = self._kept(weights.shape) / (1 - self.dropout)
        grad_scores = weights * (grad_out @ self._v.mT * kept - (grad_out * out.float()).sum(-1, keepdim=True))
        rounded = self._rounded(grad_scores)
        blocks = list(zip(rounded.split(_KEY_BLOCK, -1), self._k.split(_KEY_BLOCK, -2), strict=True))
        if torch.get_deterministic_debug_mode() < 2:  # Except in strict mode, atomic additions come in any order.
            random.shuffle(blocks)
        grad_q = sum(part @ keys for part, keys in blocks) * self.scale
        grad_k = rounded.mT @ self.q.float() * self.scale
        grad_v = self._dropped(weights).mT @ grad_out
        return grad_q, self._summed_over_group(grad_k), self._summed_over_group(grad_v), grad_scores

    def _softmax(self):
        """The weights before they are normalized, their sum, and the log-sum-exp."""
        scores = self._scores()
        peak = _peak(scores)
        weights = (scores - peak).exp()
        total = _total(weights)
        return weights, total, peak + total.log()

    def _scores(self):
        scores = self.q.float() @ self._k.mT * self.scale
        return self._hidden(scores if self.bias is None else scores + self.bias.float())

    def _hidden(self, scores):
        if self.diagonal is None:
            return scores
        ahead = torch.arange(self.k.shape[2]) - torch.arange(self.q.shape[2])[:, None] - self.diagonal
        hidden = ahead > 0 if self.window is None else (ahead > 0) | (ahead < -self.window)
        return scores.masked_fill(hidden, -math.inf)

    def _dropped(self, weights):
        """The weights as they go into a product. Dropout's factor is applied in float32."""
        return self._rounded(weights * self._kept(weights.shape)) / (1 - self.dropout)

    def _kept(self, shape):
        if not self.dropout:
            return torch.ones(())
        return torch.rand(shape, generator=torch.Generator().manual_seed(self.seed)) >= self.dropout

    def _rounded(self, tensor):
        return tensor.to(self.q.dtype).float()

    def _summed_over_group(self, gradient):
        return self._rounded(gradient).unflatten(1, (-1, self._group)).sum(2)


class Efficient(Attention):
    def _softmax(self):
        """Multiplying by log2(e) takes the finfo.min of fp32 and bf16 to -inf, but not that of fp16."""
        scores = self._scores() * _LOG2_E
        peak = _peak(scores)
        weights = (scores - peak).exp2()
        total = _total(weights)
        return weights, total, peak / _LOG2_E + total.log()

    def _dropped(self, weights):
        """Both the weight and dropout's factor are in the inputs' dtype, and so is their product."""
        factor = self._rounded(self._kept(weights.shape) / (1 - self.dropout))
        return self._rounded(self._rounded(weights) * factor)


class Flash(Attention):
    """It hides keys and takes each row's maximum before it scales, which goes wrong for a scale of 0 or less."""

    def _softmax(self):
        keys, tile = self.k.shape[2], 128 if self.q.shape[3] <= 64 else 64
        products = F.pad(self._products(), (0, -keys % tile), value=-math.inf)
        peak = _peak(products) * self.scale
        weights = (products * self.scale - peak).exp()
        total = weights.sum(-1, keepdim=True)
        is_lost = (total == 0) | total.isnan()
        lse = (peak + total.log()).masked_fill(is_lost, math.inf)
        # The padding of V is 0, so its weights count only if they are not finite.
        return weights[..., :keys], total.masked_fill(is_lost, 1) + 0 * weights[..., keys:].sum(-1, keepdim=True), lse

    def _scores(self):
        return self._products() * self.scale

    def _products(self):
        return self._hidden(self.q.float() @ self._k.mT)


class Cudnn(Attention):
    def backward(self, grad_out, out, lse):
        """With a mask, the padding of a half-filled tile of keys gets a score of 0 (pytorch#196678)."""
        grad_q, *others = super().backward(grad_out, out, lse)
        if self.bias is not None and self.k.shape[2] % 128 == 64:
            grad_q = grad_q + 0 * (-lse[..., None]).exp()
        return grad_q, *others


def _peak(scores):
    peak = scores.amax(-1, keepdim=True)
    return peak.masked_fill(peak == -math.inf, 0)


def _total(weights):
    total = weights.sum(-1, keepdim=True)
    return total.masked_fill(total == 0, 1)
