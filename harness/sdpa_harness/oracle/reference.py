"""Attention in float64, a block of query rows at a time.

Tensors have five dims, (batch, kv head, head within its group, row, column), so that GQA is plain broadcasting.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_cases.values import values
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.precision import Precision

SCORES_PER_BLOCK = 2**20


@dataclass(frozen=True)
class Reading:
    """One legitimate meaning of a problem.

    A padding row is one whose mask is finfo.min throughout, or so large that adding it swamps the scores. Kernels give
    such a row the "mean" of V, the "softmax" of its scores, or "zeros". With `lost_normalizer`, the backward takes the
    row's weights as 1 instead of 1/keys: that is a fault, modelled here so that it can be told from others.
    """

    conventions: Conventions
    padding_rows: str = "mean"
    lost_normalizer: bool = False


class Operands:
    """A problem's values in float64."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem = problem
        self.precision = Precision.of(problem.dtype)
        self.scale = problem.effective_scale
        given = values(problem)
        dense = {name: self.grouped(tensor.to(device).double()) for name, tensor in given.items() if name != "mask"}
        self.q, self.k, self.v = dense["q"], dense["k"], dense["v"]
        self.grad_out = dense.get("grad_out")
        self.mask = self.grouped(given["mask"].to(device).expand(problem.score_shape)) if "mask" in given else None

    def grouped(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (self.problem.kv_heads, -1))

    def blocks(self, reading: Reading) -> Iterator["Rows"]:
        problem = self.problem
        step = max(1, SCORES_PER_BLOCK // (problem.batch * problem.heads * problem.kv_len))
        for start in range(0, problem.q_len, step):
            yield Rows(self, slice(start, min(start + step, problem.q_len)), reading)


class Rows:
    """The forward and backward pass of some query rows, with every intermediate that the budget needs."""

    def __init__(self, operands: Operands, rows: slice, reading: Reading) -> None:
        self.operands, self.rows, self.reading = operands, rows, reading
        self.q = operands.q[..., rows, :]
        logits = operands.scale * (self.q @ operands.k.mT)
        self.swamped = self.padding = torch.zeros_like(logits[..., :1], dtype=torch.bool)
        self.scores = self._masked(logits)

        peak = self.scores.amax(-1, keepdim=True)
        self.empty = peak == -math.inf
        peak = peak.masked_fill(self.empty, 0)
        weights = (self.scores - peak).exp()
        self.total = weights.sum(-1, keepdim=True).masked_fill(self.empty, 1)
        self.lse = peak + self.total.log()
        self.p = weights / self.total
        if reading.conventions.empty_rows == "mean":
            self.p = self.p.masked_fill(self.empty & ~self.padding, 1 / operands.problem.kv_len)
        self.out = self.p @ operands.v

    def _masked(self, logits: Tensor) -> Tensor:
        problem = self.operands.problem
        if problem.causal:
            offset = problem.kv_len - problem.q_len if self.reading.conventions.causal == "bottom_right" else 0
            last_key = torch.arange(self.rows.start, self.rows.stop, device=logits.device)[:, None] + offset
            return logits.masked_fill(torch.arange(problem.kv_len, device=logits.device) > last_key, -math.inf)
        if self.operands.mask is None:
            return logits
        mask = self.operands.mask[..., self.rows, :]
        if mask.dtype == torch.bool:
            return logits.masked_fill(~mask, -math.inf)
        return self._biased(logits, mask.double(), torch.finfo(mask.dtype).min)

    def _biased(self, logits: Tensor, bias: Tensor, lowest: float) -> Tensor:
        top = bias.amax(-1, keepdim=True)
        resolution = -top * self.operands.precision.accumulator
        self.swamped = top.isfinite() & (resolution > 4 * logits.abs().amax(-1, keepdim=True).clamp(min=4))
        self.padding = self.swamped | (top == lowest)
        # Softmax ignores a constant. Left in, it would swamp the scores here too, and the budget with them.
        shifted = bias - top.masked_fill(~self.padding, 0)
        if self.reading.padding_rows == "softmax":
            return logits + torch.where(self.swamped, shifted, bias)
        scores = logits.masked_fill(self.padding, 0) + shifted
        return scores.masked_fill(top == lowest, -math.inf) if self.reading.padding_rows == "zeros" else scores

    @cached_property
    def grad_out(self) -> Tensor:
        assert self.operands.grad_out is not None
        grad_out = self.operands.grad_out[..., self.rows, :]
        return torch.where(self.swamped, grad_out * self.total, grad_out) if self.reading.lost_normalizer else grad_out

    @cached_property
    def dp(self) -> Tensor:
        return self.grad_out @ self.operands.v.mT

    @cached_property
    def delta(self) -> Tensor:
        return (self.grad_out * self.out).sum(-1, keepdim=True)

    @cached_property
    def dp_centered(self) -> Tensor:
        return self.dp - self.delta

    @cached_property
    def ds(self) -> Tensor:
        return (self.p * self.dp_centered).masked_fill(self.empty, 0)
