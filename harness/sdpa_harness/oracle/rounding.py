"""Bounds the rounding errors of a fused attention kernel in one block of query rows. docs/verdict.md has the outline.

An error is either `noise`, which adds in squares because its terms are independent, or `slack`, which adds linearly.
`unit` is the unit roundoff. As in FlashAttention, P is the softmax weights, dP and dS are the gradients of the weights
and scores, and delta = rowsum(grad_out * out). The backward rebuilds P from the saved log-sum-exp (lse).
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from sdpa_cases.values import torch_dtype
from sdpa_harness.oracle.conventions import FLUSH
from sdpa_harness.oracle.reference import Rows

# Where the softmax is not linear, a score may move by this many times its noise: over seven standard deviations.
MAX_MOVE = 3
# With this much noise in its log-sum-exp, a row's rebuilt weights are off by a factor of e, so any gradient is right.
LOST_LSE = 1.0
# A rebuilt weight is not normalized, so it can exceed 1. Its logarithm reaches this only in rows that are far past
# LOST_LSE. The ceiling keeps exp() finite there, since infinity times 0 would turn a whole head's budget into NaN.
MAX_LOG_WEIGHT = 20
# Only a float64 mask of finfo.min brings a score's noise this far. The ceiling keeps its square finite.
MAX_SCORE_NOISE = 1e100
# A kernel converts three times on the way to a result: the weights or dS, a partial result, and the whole one.
TRUNCATIONS = 3


def _has_equal_features(rows: Tensor) -> Tensor:
    return (rows == rows[..., :1]).all(-1, keepdim=True)


class RowErrors:
    """The largest errors that a correct kernel makes in each intermediate of some rows."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._operands, self._precision, self._problem = rows.operands, rows.precision, rows.operands.problem
        self._copies, self._unfused = rows.operands.key_copies, rows.interpretation.conventions.unfused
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
        underflow = precision.operand_underflow / min(prescale, 1) if prescale else 0.0
        if precision.operand:
            underflow = max(underflow, precision.underflow)
        floor = precision.floor * whole.abs().max() if precision.floor else 0.0
        return part.square() + (min(underflow, 1e30) + floor) ** 2 / precision.unit**2  # The cap keeps it finite.

    def flushed(self, operand: Tensor) -> Tensor:
        """Returns the size of what a matrix product loses of an input."""
        return operand.abs() * (operand.abs() < self._precision.flush)

    def _flushed_terms(self, left: Tensor, right: Tensor) -> Tensor | float:
        """Returns what the dot products of two inputs' rows lose to subnormals that are flushed."""
        if not self._precision.flush:
            return 0.0
        return self.flushed(left) @ right.abs().mT + left.abs() @ self.flushed(right).mT

    def _dot(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns the error of summing the dot products of two inputs' rows."""
        precision, terms = self._precision, left.shape[-1]
        # Each product is rounded once, and the errors of the additions are independent, so they grow as a root.
        relative = (1 + math.sqrt(terms) / 2) * precision.accumulator
        # Equal terms make each addition round the same way, so the errors add up.
        equal_terms = (_has_equal_features(left) & _has_equal_features(right).mT).double()
        return (relative + equal_terms * terms / 2 * precision.accumulator) * (left.abs() @ right.abs().mT)

    @cached_property
    def logit(self) -> Tensor:
        """Noise of a score before the mask."""
        rows, precision = self.rows, self._precision
        operands = precision.unit * (self.q_squares @ self.k_squares.mT).sqrt()
        # Equal features get equal rounding errors, which do not average out.
        uniform_q, uniform_k = map(_has_equal_features, (rows.q, self._operands.k))
        correlated = precision.unit * (rows.q.sum(-1, keepdim=True) * self._operands.k.mean(-1).unsqueeze(-2)).abs()
        operands = operands.maximum(correlated * (uniform_q | uniform_k.mT))
        dot = self._dot(rows.q, self._operands.k) + self._flushed_terms(rows.q, self._operands.k)
        noise = abs(self._operands.scale) * (operands + dot)
        if cap := self._problem.softcap:  # The capped score is rounded, and tanh errs by two units of the accumulator.
            noise = noise.hypot(precision.unit * rows.logits) + 2 * precision.accumulator * cap
        # An unfused kernel scales both Q and K, by a rounded root, and rounds the product.
        return noise.hypot(2 * precision.unit * rows.uncapped) if self._unfused else noise

    @cached_property
    def score(self) -> Tensor:
        """Noise of a score, which is the relative noise of its weight."""
        rows, precision = self.rows, self._precision
        # The accumulator rounds a score twice: when the mask is added, and when the row's maximum is taken off.
        noise = self.logit + 2 * precision.accumulator * rows.scores.abs()
        if self._unfused:  # Such a kernel rounds the masked score, its distance from the maximum, and its exp.
            noise = noise.hypot(precision.unit * rows.scores.hypot(rows.log_p.abs() + 1))
        # A rounded scale, or features of Q that all round alike, multiply a whole row by about 1 + unit / 2.
        noise = noise.maximum(precision.unit * rows.centered_logits.abs() / 2)
        if rows.bias is not None:
            # A kernel may round the bias. Entries equal to the row's largest move with it, which changes nothing
            # but the log-sum-exp, and the share of a sink.
            top = rows.bias.amax(-1, keepdim=True)
            moves_the_whole_row = (rows.bias == top) & (rows.sink_p is None and not self._problem.lse)
            noise = noise.hypot((precision.unit * rows.bias).masked_fill(moves_the_whole_row, 0))
        if rows.alibi is not None and self._operands.slopes is not None:
            # ALiBi may be rounded like any bias. A causal kernel may add slope * key, which only shifts a whole row.
            span = self._problem.q_len + self._problem.kv_len
            noise = noise.hypot(precision.unit * rows.alibi) + precision.accumulator * self._operands.slopes * span
        ignores_logits = rows.padding & (rows.interpretation.padding_rows != "softmax")
        return noise.clamp(max=MAX_SCORE_NOISE).masked_fill((rows.scores == -math.inf) | ignores_logits, 0)

    def _weight_change(self, noise: Tensor, shift: Tensor | float, ceiling: float) -> Tensor:
        """Returns how far a weight can move. It is `p * noise` for small noise; large noise can flip a near tie."""
        max_change = MAX_MOVE * noise
        return (self.rows.log_p + max_change + shift).clamp(max=ceiling).exp() * -(-max_change).expm1() / MAX_MOVE

    def _log_total(self, change: Tensor) -> Tensor:
        """Returns how far the log-sum-exp moves if `change` is added to the scores."""
        of_keys = (self.rows.log_p + change).logsumexp(-1, keepdim=True)
        return of_keys if self.rows.sink_p is None else of_keys.logaddexp(self.rows.sink_p.log())

    @cached_property
    def weight(self) -> Tensor:
        """Noise of a weight in the forward, from that of the scores."""
        others_shrink = -self._log_total(-MAX_MOVE * self.score)
        return self._weight_change(self.score, others_shrink.masked_fill(self.rows.empty, 0), ceiling=0)

    @cached_property
    def lost_weight(self) -> Tensor:
        """What a weight loses to underflow when it is rounded. With dropout, it is rounded again once it is scaled."""
        rows, precision = self.rows, self._precision
        lost = rows.dropped(rows.p.clamp(max=precision.operand_underflow + precision.floor)) + FLUSH
        return lost + rows.kept_p.clamp(max=precision.underflow) if self._operands.dropout else lost

    @cached_property
    def dropout_factor(self) -> float:
        """The relative error of every kept weight if 1 / (1 - p) is rounded to the inputs' dtype."""
        factor = 1 / (1 - self._operands.dropout)
        rounded = torch.tensor(factor, dtype=torch_dtype(self._problem.dtype)).item()
        return min(abs(rounded / factor - 1), self._precision.unit)  # The factor can overflow fp16.

    @cached_property
    def weight_slack(self) -> Tensor:
        return self.lost_weight + self._precision.sum_error(self._problem.kv_len) * self.rows.kept_p

    @cached_property
    def rounded_weights(self) -> Tensor:
        """Variance from rounding the weights. Equal keys get equal errors, which do not average out."""
        return self._copies * (self._precision.unit * self.rows.kept_p).square()

    @cached_property
    def moved_weights(self) -> Tensor:
        return self._copies * self.weight.square()

    @cached_property
    def row_factor(self) -> Tensor:
        """Relative variance of an output row.

        A kernel that splits the keys rounds both its partial and final outputs, and merges by rounded log-sum-exps.
        The clamp keeps the square finite beside a mask of finfo.min.
        """
        merged = (2 * self._precision.accumulator * self.rows.lse).clamp(-1e6, 1e6)
        variance = 2 * self._precision.unit**2 + merged.square()
        return variance if self.rows.sink_p is None else variance + (self._moved_share / self.keys_share).square()

    @cached_property
    def keys_share(self) -> Tensor:
        """The weight that a sink leaves to the keys. The clamp lets it be a divisor."""
        return self.rows.p.sum(-1, keepdim=True).clamp(min=1e-100)

    @cached_property
    def _moved_share(self) -> Tensor:
        """How far `keys_share` moves with an error that all scores have in common, which a sink keeps from cancelling.

        It is the share times the sink's weight times the error, if the error is small. A large one can flip a near tie.
        """
        rows, sinks = self.rows, self._operands.sinks
        assert sinks is not None
        shared = (rows.scores.softmax(-1) * self.score).sum(-1, keepdim=True).nan_to_num()
        shared += self._precision.unit * (rows.p * rows.logits).sum(-1, keepdim=True).abs() / 2
        log_odds, max_change = rows.scores.logsumexp(-1, keepdim=True) - sinks, MAX_MOVE * shared
        rise, fall = ((max_change + side).sigmoid() * (-side).sigmoid() for side in (log_odds, -log_odds))
        return rise.maximum(fall) * -(-max_change).expm1() / MAX_MOVE

    @cached_property
    def lse(self) -> Tensor:
        """Noise of the saved log-sum-exp."""
        rows, precision = self.rows, self._precision
        inherited = self._log_total(MAX_MOVE * self.score).clamp(min=0) / MAX_MOVE
        return inherited + 2 * precision.accumulator * rows.lse.abs() + precision.sum_error(self._problem.kv_len)

    @cached_property
    def rebuilt_weight(self) -> Tensor:
        """Noise of a weight that the backward rebuilds from the log-sum-exp, and rounds."""
        change = self._weight_change(self.score.hypot(self.lse), 0, ceiling=MAX_LOG_WEIGHT)
        return change.hypot(self._precision.unit * self.rows.p)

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
        noise = self._dot(rows.grad_out, self._operands.v)
        if precision.operand:
            noise += precision.operand * (self.grad_out_squares @ self.v_squares.mT).sqrt()
        noise = rows.dropped(noise)
        # An unfused kernel stores dP in the inputs' dtype.
        return noise.hypot(precision.unit * rows.dp) if self._unfused else noise

    @cached_property
    def delta(self) -> Tensor:
        """Noise of the row sum of grad_out * out, which kernels take from the rounded output."""
        rows, precision = self.rows, self._precision
        terms = rows.grad_out * rows.out
        by_key = self._copies * (rows.p * (precision.unit * rows.dp).hypot(self._dp)).square()
        by_key += self.moved_weights * rows.dp_centered.square()
        variance = precision.unit**2 * terms.square().sum(-1, keepdim=True) + self.row_factor * rows.delta.square()
        summation = precision.sum_error(self._problem.v_dim) * terms.abs() + precision.underflow * rows.grad_out.abs()
        slack = (self.weight_slack * rows.dp.abs()).sum(-1, keepdim=True) + summation.sum(-1, keepdim=True)
        slack += TRUNCATIONS * precision.shrink * rows.delta.abs()
        if precision.flush:  # The output lacks the flushed subnormals of V.
            slack += (rows.grad_out.abs() * (rows.kept_p @ self.flushed(self._operands.v))).sum(-1, keepdim=True)
        # All of this counts as noise later, which is multiplied by `budget.MARGIN`. So half of the slack is ample.
        return (variance + by_key.sum(-1, keepdim=True)).sqrt() + slack / 2

    @cached_property
    def ds_shared(self) -> Tensor:
        """Error of dS if all weights err in the same direction, as they do when rows or keys are alike."""
        return self.rebuilt_weight * self.rows.dp_centered

    @cached_property
    def ds_variance(self) -> Tensor:
        variance = self.ds_shared.square() + (self.rows.p * self._dp).square()
        # `ds_shift` may cancel over the keys, but its rounding does not, and is the only error where dP hardly varies.
        variance += (self._precision.unit * self.ds_shift).square()
        cap = self._problem.softcap  # The slope of tanh changes by less than 2 / cap for each unit of the score.
        return variance + (2 * self.score / cap * self.rows.ds).square() if cap else variance

    @cached_property
    def ds_shift(self) -> Tensor:
        """Error of dS from that of delta, which a whole row shares."""
        return self.rows.p * self.delta

    @cached_property
    def p_from_scale(self) -> Tensor:
        """How far each weight moves, with its sign, if the scale of the scores is too large by one unit.

        A weight far below its row's largest moves by many units, and all such weights move in the same direction.
        """
        rows = self.rows
        ignores_logits = rows.empty | (rows.padding & (rows.interpretation.padding_rows != "softmax"))
        move = (self._precision.unit * rows.through_softcap(rows.uncapped)).masked_fill_(ignores_logits, 0)
        return rows.p * (move - (rows.p * move).sum(-1, keepdim=True))

    @cached_property
    def ds_from_scale(self) -> Tensor:
        """The same for dS, which moves with its weight and with delta."""
        rows, move = self.rows, self.p_from_scale
        return move * rows.dp_centered - rows.p * (move * rows.dp).sum(-1, keepdim=True)

    @cached_property
    def dlogits_from_scale(self) -> Tensor:
        """The same for the gradient before the softcap, whose slope moves too."""
        rows, cap = self.rows, self._problem.softcap
        if not cap:
            return self.ds_from_scale
        of_slope = -2 * self._precision.unit * rows.logits * rows.uncapped / cap**2
        return rows.through_softcap(self.ds_from_scale + of_slope * rows.ds)

    def ds_slack(self, scale: float) -> Tensor:
        """Underflow of `scale * dS`, which a kernel may round before or after it applies the scale."""
        rows, precision = self.rows, self._precision
        size = scale * rows.ds.abs()
        step = precision.operand_underflow * max(scale, 1) + precision.floor * size.max()
        # dS may be made from weights that were already rounded.
        inherited = scale * (rows.p.clamp(max=precision.underflow) + FLUSH) * rows.dp_centered.abs()
        if self._unfused:  # Such a kernel rounds before and after it scales. The first rounding can double dS.
            inherited += (2 * (size + inherited)).clamp(max=precision.underflow)
        if precision.flush:
            inherited += scale * rows.kept_p * self._flushed_terms(rows.grad_out, self._operands.v)
        return size.clamp(max=step) + inherited + FLUSH

    @cached_property
    def unjudged_out(self) -> Tensor:
        """Infinite for each row whose output may be anything, and 0 for the others."""
        undefined = self.rows.empty & (self.rows.interpretation.conventions.empty_rows == "undefined")
        return torch.zeros_like(self.rows.lse).masked_fill(undefined, math.inf)

    @cached_property
    def unjudged_gradients(self) -> Tensor:
        return self.unjudged_out.masked_fill(self.lse > LOST_LSE, math.inf)
