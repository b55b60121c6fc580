"""Follows a fused kernel's roundings through one block of rows. docs/verdict.md derives each term.

An error is either `noise`, which adds in squares because its terms are independent, or `slack`, which adds up.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from sdpa_harness.oracle.precision import FLUSH
from sdpa_harness.oracle.reference import Rows

# Where the softmax is not linear, a score may move by this many times its noise: over seven standard deviations.
REACH = 3
# With this much noise in its log-sum-exp, a row's rebuilt weights are off by a factor of e, so any gradient is right.
LOST_LSE = 1.0
# A rebuilt weight is not normalized, so it can exceed 1. Its logarithm reaches this only in rows that are far past
# LOST_LSE. The ceiling keeps exp() finite there, since infinity times 0 would turn a whole head's budget into NaN.
MAX_LOG_WEIGHT = 20


class RowErrors:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._operands, self._precision, self._problem = rows.operands, rows.precision, rows.operands.problem
        self._copies = rows.operands.key_copies
        scale = abs(rows.operands.scale)
        self.q_squares = self._squares(rows.q, rows.operands.q, prescale=scale)
        self.k_squares = self._squares(rows.operands.k, rows.operands.k, prescale=scale)
        if sizes := rows.operands.rotated_sizes:  # Each element has been rounded three times already.
            self.q_squares = 2 * self.q_squares + sizes["q"][..., rows.rows, :].square()
            self.k_squares = 2 * self.k_squares + sizes["k"].square()
        self.v_squares = self._squares(rows.operands.v, rows.operands.v)

    def _squares(self, part: Tensor, whole: Tensor, prescale: float = 0.0) -> Tensor:
        """Returns an operand's squares, enlarged so that `unit` times their root covers its underflow too."""
        precision = self._precision
        underflow = precision.underflow / min(prescale, 1) if prescale else 0.0
        if precision.operand:
            underflow = max(underflow, precision.underflow)
        floor = precision.floor * whole.abs().max() if precision.floor else 0.0
        return part.square() + (min(underflow, 1e30) + floor) ** 2 / precision.unit**2  # The cap keeps it finite.

    @cached_property
    def logit(self) -> Tensor:
        """Noise of a score before the mask."""
        rows, precision = self.rows, self._precision
        operands = precision.unit * (self.q_squares @ self.k_squares.mT).sqrt()
        # Equal features get equal rounding errors, which do not average out.
        uniform_q, uniform_k = ((each == each[..., :1]).all(-1, keepdim=True) for each in (rows.q, self._operands.k))
        coherent = precision.unit * (rows.q.sum(-1, keepdim=True) * self._operands.k.mean(-1).unsqueeze(-2)).abs()
        operands = operands.maximum(coherent * (uniform_q | uniform_k.mT))
        dot = precision.dot_error(self._problem.head_dim) * (rows.q.abs() @ self._operands.k.abs().mT)
        noise = abs(self._operands.scale) * (operands + dot)
        if cap := self._problem.softcap:  # The capped score is rounded, and tanh errs by two units of the accumulator.
            noise = noise.hypot(precision.unit * rows.logits) + 2 * precision.accumulator * cap
        # An unfused kernel scales both Q and K, by a rounded root, and rounds the product.
        return noise.hypot(2 * precision.unit * rows.uncapped) if rows.interpretation.conventions.unfused else noise

    @cached_property
    def score(self) -> Tensor:
        """Noise of a score, which is the relative noise of its weight."""
        rows, precision = self.rows, self._precision
        # The accumulator rounds a score twice: when the mask is added, and when the row's maximum is taken off.
        noise = self.logit + 2 * precision.accumulator * rows.scores.abs()
        if (
            rows.interpretation.conventions.unfused
        ):  # It rounds the masked score, its distance from the top, and its exp.
            noise = noise.hypot(precision.unit * rows.scores.hypot(rows.log_p.abs() + 1))
        # A rounded scale, or features of Q that all round alike, stretch a whole row by about half a unit.
        noise = noise.maximum(precision.unit * rows.centered_logits.abs() / 2)
        if rows.bias is not None:
            # A kernel may round the bias. Entries equal to the row's largest move with it, which changes nothing.
            top = rows.bias.amax(-1, keepdim=True)
            noise = noise.hypot((precision.unit * rows.bias).masked_fill(rows.bias == top, 0))
        return noise.masked_fill((rows.scores == -math.inf) | rows.ignores_logits, 0)

    def _moved(self, noise: Tensor, shift: Tensor | float, ceiling: float) -> Tensor:
        """Returns how far a weight can move. That is `p * noise` while it is small; beyond, a near tie can flip."""
        reach = REACH * noise
        return (self.rows.log_p + reach + shift).clamp(max=ceiling).exp() * -(-reach).expm1() / REACH

    @cached_property
    def weight(self) -> Tensor:
        """Noise of a weight in the forward, from that of the scores."""
        others_shrink = -(self.rows.log_p - REACH * self.score).logsumexp(-1, keepdim=True)
        return self._moved(self.score, others_shrink.masked_fill(self.rows.empty, 0), ceiling=0)

    @cached_property
    def lost_weight(self) -> Tensor:
        """What a weight loses to underflow when it is rounded."""
        return self.rows.dropped(self.rows.p.clamp(max=self._precision.underflow + self._precision.floor)) + FLUSH

    @cached_property
    def _weight_slack(self) -> Tensor:
        return self.lost_weight + self._precision.sum_error(self._problem.kv_len) * self.rows.kept_p

    @cached_property
    def _rounded_weights(self) -> Tensor:
        """Variance from rounding the weights. Equal keys get equal errors, which do not average out."""
        return self._copies * (self._precision.unit * self.rows.kept_p).square()

    @cached_property
    def _moved_weights(self) -> Tensor:
        return self._copies * self.weight.square()

    @cached_property
    def _row_factor(self) -> Tensor:
        """Relative variance of an output row.

        A kernel that splits the keys rounds twice, its partial outputs too, and weighs them by rounded log-sum-exps.
        The clamp keeps the square finite beside a mask of finfo.min.
        """
        return 2 * self._precision.unit**2 + (2 * self._precision.accumulator * self.rows.lse).clamp(-1e6, 1e6).square()

    def out(self) -> tuple[Tensor, Tensor]:
        """Variance and slack of the output."""
        rows, v, moved, precision = self.rows, self._operands.v, self._moved_weights, self._precision
        kept = rows.dropped(moved)
        # The sum over keys of moved * (V - out)^2, multiplied out so that it needs only matrix products.
        spread = rows.dropped(kept) @ v.square() - 2 * rows.out * (kept @ v)
        spread += rows.out.square() * moved.sum(-1, keepdim=True)
        variance = self._row_factor * rows.out.square() + self._rounded_weights @ self.v_squares
        # Adding a zero is exact, which keeps a sparse V sharp in long rows.
        numerator = precision.sum_error((v != 0).sum(-2, keepdim=True).double()) * (rows.kept_p @ v.abs())
        denominator = precision.sum_error(self._problem.kv_len) * rows.out.abs()
        # An underflow may come in a partial output, and again in the final one.
        slack = numerator + denominator + self.lost_weight @ v.abs() + 2 * precision.underflow
        return variance + spread.clamp(min=0), slack

    def weights_sum(self) -> tuple[Tensor, Tensor]:
        """Variance and slack of the output when V is 1."""
        variance = self._row_factor + self._rounded_weights.sum(-1, keepdim=True)
        return variance, 2 * self._weight_slack.sum(-1, keepdim=True)

    @cached_property
    def lse(self) -> Tensor:
        """Noise of the saved log-sum-exp."""
        rows, precision = self.rows, self._precision
        inherited = (rows.log_p + REACH * self.score).logsumexp(-1, keepdim=True).clamp(min=0) / REACH
        return inherited + 2 * precision.accumulator * rows.lse.abs() + precision.sum_error(self._problem.kv_len)

    @cached_property
    def rebuilt_weight(self) -> Tensor:
        """Noise of a weight that the backward rebuilds from the log-sum-exp, and rounds."""
        return self._moved(self.score.hypot(self.lse), 0, ceiling=MAX_LOG_WEIGHT).hypot(
            self._precision.unit * self.rows.p
        )

    @cached_property
    def grad_out_squares(self) -> Tensor:
        assert self._operands.grad_out is not None
        return self._squares(self.rows.grad_out, self._operands.grad_out)

    @cached_property
    def _dp(self) -> Tensor:
        """Noise of dP = grad_out @ V.mT, from its sum and from operands that are rounded for the product.

        It matters where dP - delta cancels, as with one key or equal values, since this noise does not cancel.
        """
        rows, precision = self.rows, self._precision
        noise = precision.dot_error(self._problem.v_dim) * (rows.grad_out.abs() @ self._operands.v.abs().mT)
        if precision.operand:
            noise += precision.operand * (self.grad_out_squares @ self.v_squares.mT).sqrt()
        return rows.dropped(noise)

    @cached_property
    def delta(self) -> Tensor:
        """Noise of the row sum of grad_out * out, which kernels take from the rounded output."""
        rows, precision = self.rows, self._precision
        terms = rows.grad_out * rows.out
        by_key = self._copies * (rows.p * (precision.unit * rows.dp).hypot(self._dp)).square()
        by_key += self._moved_weights * rows.dp_centered.square()
        variance = precision.unit**2 * terms.square().sum(-1, keepdim=True) + self._row_factor * rows.delta.square()
        summation = precision.sum_error(self._problem.v_dim) * terms.abs() + precision.underflow * rows.grad_out.abs()
        slack = (self._weight_slack * rows.dp.abs()).sum(-1, keepdim=True) + summation.sum(-1, keepdim=True)
        # All of this counts as noise later, and so is multiplied by the margin. Half of the slack is ample for that.
        return (variance + by_key.sum(-1, keepdim=True)).sqrt() + slack / 2

    @cached_property
    def ds_shared(self) -> Tensor:
        """Error of dS if all weights err in the same direction, as they do when rows or keys are alike."""
        return self.rebuilt_weight * self.rows.dp_centered

    @cached_property
    def ds_variance(self) -> Tensor:
        variance = self.ds_shared.square() + (self.rows.p * self._dp).square()
        # The shift may cancel over the keys, but not its rounding, which is all there is where dP hardly varies.
        variance += (self._precision.unit * self.ds_shift).square()
        cap = self._problem.softcap  # The slope of tanh changes by less than 2 / cap for each unit of the score.
        return variance + (2 * self.score / cap * self.rows.ds).square() if cap else variance

    @cached_property
    def ds_shift(self) -> Tensor:
        """Error of dS from that of delta, which a whole row shares."""
        return self.rows.p * self.delta

    def ds_slack(self, scale: float) -> Tensor:
        """Underflow of `scale * dS`, which a kernel may round before or after it applies the scale."""
        rows, precision = self.rows, self._precision
        size = scale * rows.ds.abs()
        step = precision.underflow * max(scale, 1) + precision.floor * size.max()
        # dS may be made from weights that were already rounded.
        inherited = scale * (rows.p.clamp(max=precision.underflow) + FLUSH) * rows.dp_centered.abs()
        return size.clamp(max=step) + inherited + FLUSH

    @cached_property
    def unjudged_out(self) -> Tensor:
        """Infinite for each row whose output may be anything, and 0 for the others."""
        undefined = self.rows.empty & (self.rows.interpretation.conventions.empty_rows == "undefined")
        return torch.zeros_like(self.rows.lse).masked_fill(undefined, math.inf)

    @cached_property
    def unjudged_gradients(self) -> Tensor:
        return self.unjudged_out.masked_fill(self.lse > LOST_LSE, math.inf)
