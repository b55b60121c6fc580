"""The error budget: each output of the reference, with the error that a correct kernel may have in each element.

`rounding` gives the errors of the intermediates, and this module adds them up. docs/verdict.md derives each term.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from sdpa_harness.oracle.bits import Memo
from sdpa_harness.oracle.conventions import FLUSH, Precision
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.oracle.rounding import TRUNCATIONS, RowErrors

# The budget is this many times the noise. A rounding counts as its largest error, which is 2.4 times its rms, so that
# is over nine standard deviations: a correct kernel stays within it on billions of elements.
MARGIN = 4
# A kernel may keep dQ in the inputs' dtype between blocks of keys, and dK and dV between blocks of rows. These are the
# block sizes of torch's fused CPU kernel, which does.
KEYS_PER_ROUNDING = 512
ROWS_PER_ROUNDING = 32


@dataclass(frozen=True)
class Expected:
    """The right value of one tensor, and the error allowed in each element."""

    value: Tensor
    noise: Tensor  # Independent errors, which add in squares.
    slack: Tensor  # Errors that add up. It is infinite where any answer is right.
    allowed_bias: Tensor  # All elements together may err this far toward or away from zero, beyond the slack.

    @cached_property
    def budget(self) -> Tensor:
        return MARGIN * self.noise + self.slack

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Expected":
        return Expected(*(function(getattr(self, field.name)) for field in fields(self)))


@dataclass(frozen=True, eq=False)
class Expectation:
    """All that is expected of a problem's outputs."""

    tensors: dict[str, Expected]  # It holds the outputs, and `weights_sum` and `dv_sum` for those invariants.
    has_padding_rows: bool
    ordinary_rows: Tensor  # These rows give a key some weight, and are not padding.
    top_keys: Tensor  # Each row gives its largest weight to this key.
    memo: Memo = field(default_factory=Memo)  # It caches what the invariants found in given outputs.


@dataclass(frozen=True)
class _Sum:
    """A gradient as a sum of terms, and its errors. Parts of one sum add field by field."""

    value: Tensor
    squares: Tensor  # The sum of the squared terms.
    variance: Tensor  # The variance of the terms' errors, if they are independent.
    shared: Tensor  # The sum of those errors, if they all have one direction.
    shift: Tensor  # The same sum for the error that comes from delta.
    slack: Tensor

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def expected(self, precision: Precision, roundings: int, sensitivity: Tensor | float) -> Expected:
        rounding = roundings * precision.unit**2 * (self.value.square() + self.squares)
        noise = (rounding + self.variance + self.shared.square() + self.shift.square()).sqrt()
        slack = self.slack + 2 * roundings * precision.underflow + TRUNCATIONS * precision.shrink * self.value.abs()
        return Expected(self.value, noise, slack, precision.unit * sensitivity * self.value.abs())


class _ByRows:
    """Tensors at rank 4, filled in block by block. Kept apart, the blocks would pin gigabytes of freed heap."""

    def __init__(self, q_len: int) -> None:
        self._q_len = q_len
        self.whole: dict[str, Tensor] = {}

    def put(self, rows: slice, **blocks: Tensor) -> None:
        for name, grouped in blocks.items():
            block = grouped.flatten(1, 2)
            if name not in self.whole:
                self.whole[name] = block.new_empty(*block.shape[:2], self._q_len, block.shape[3])
            self.whole[name][:, :, rows] = block


def expect(operands: Operands, interpretation: Interpretation, keep: Tensor | None = None) -> Expectation:
    """Computes the reference and the budget. `keep` marks the weights that dropout kept."""
    problem, precision = operands.problem, interpretation.precision(operands.problem)
    by_rows, expected_by_rows = _ByRows(problem.q_len), defaultdict[str, _ByRows](lambda: _ByRows(problem.q_len))
    sums: dict[str, _Sum] = {}

    for rows in operands.blocks(interpretation, keep):
        errors = RowErrors(rows)
        # A gradient's relative change with the scale, which a kernel may round: once directly, and through the weights.
        sensitivity = 1 + (rows.p * rows.centered_logits.square()).sum(-1, keepdim=True)
        by_rows.put(
            rows.rows,
            padding=rows.padding,
            ordinary=~(rows.padding | rows.empty) & (rows.p > 0).any(-1, keepdim=True),
            top_keys=rows.p.argmax(-1, keepdim=True),
            sensitivity=sensitivity,
        )
        block = {"out": _out(errors), "weights_sum": _weights_sum(errors)}
        if "scores" in problem.side_outputs:
            block["scores"] = _scores(errors)
        if problem.lse:
            block["lse"] = _lse(errors)
        if "dq" in problem.gradients:
            block["dq"] = _dq(errors).expected(precision, -(-problem.kv_len // KEYS_PER_ROUNDING), sensitivity)
        for name, expected in block.items():
            expected_by_rows[name].put(rows.rows, **vars(expected))
        for name, part in _sums_over_rows(errors).items():
            sums[name] = sums[name] + part if name in sums else part

    tensors = {name: Expected(**each.whole) for name, each in expected_by_rows.items()}
    tensors |= _returned_operands(operands, precision)
    sensitivity = by_rows.whole["sensitivity"].mean()
    roundings = problem.heads // problem.kv_heads * -(-problem.q_len // ROWS_PER_ROUNDING)
    for name, total in sums.items():
        if name in ("dmask", "dsinks"):
            stored = Precision.of(problem.dtype_of(name[1:]))
            coarser = replace(precision, unit=max(precision.unit, stored.unit))
            tensors[name] = total.expected(coarser, 2, sensitivity)
        else:
            # Kernels round each head's share before they add up a group, so the shares' errors add too.
            tensors[name] = total.expected(precision, roundings, sensitivity).mapped(lambda shares: shares.sum(2))
    if problem.broadcast != "none":
        for name in tensors.keys() & {"dq", "dk", "dv", "dv_sum"}:
            tensors[name] = _summed_to(tensors[name], problem.shape(name[1]))
    whole = by_rows.whole
    return Expectation(tensors, bool(whole["padding"].any()), whole["ordinary"], whole["top_keys"])


def _summed_to(shares: Expected, shape: tuple[int, ...]) -> Expected:
    """The gradient of a tensor that is broadcast over the batch or the heads. As with GQA, the errors add."""
    return shares.mapped(lambda each: each.sum_to_size(*shape[:2], *each.shape[2:]))


def _out(errors: RowErrors) -> Expected:
    rows, unit = errors.rows, errors.rows.precision.unit
    variance, slack = errors.out()
    change_with_scale = (rows.kept_p * rows.centered_logits) @ rows.operands.v
    equal_weights = rows.padding | rows.empty  # Equal weights all round the same way.
    allowed_bias = unit * (change_with_scale.abs() + rows.out.abs() * equal_weights)
    return Expected(rows.out, variance.sqrt(), slack + errors.unjudged_out, allowed_bias)


def _weights_sum(errors: RowErrors) -> Expected:
    variance, slack = errors.weights_sum()
    total = errors.rows.kept_p.sum(-1, keepdim=True)
    slack = slack.masked_fill(errors.rows.padding | errors.rows.empty, math.inf)
    return _unbiased(total, variance.sqrt(), slack)


def _product(
    errors: RowErrors,
    left: Tensor,
    right: Tensor,
    right_squares: Tensor,
    *,
    variance: Tensor,
    shared: Tensor,
    slack: Tensor,
) -> _Sum:
    """Returns `left @ right` with its errors, given those of `left`."""
    value = left @ right
    squares = left.square() @ right_squares
    slack = slack @ right.abs() + (left.abs() @ errors.flushed(right) if errors.rows.precision.flush else 0)
    return _Sum(value, squares, variance @ right_squares, shared @ right, torch.zeros_like(value), slack)


def _dq(errors: RowErrors) -> _Sum:
    rows, operands = errors.rows, errors.rows.operands
    scale, summation = operands.scale, rows.precision.sum_error(operands.problem.kv_len)
    product = _product(
        errors,
        scale * rows.through_softcap(rows.ds),
        operands.k,
        errors.k_squares,
        variance=scale**2 * errors.ds_variance * operands.key_copies,
        shared=scale * rows.through_softcap(errors.ds_shared),
        slack=errors.ds_slack(abs(scale)) + summation * (scale * rows.ds).abs(),
    )
    shift = scale * rows.through_softcap(errors.ds_shift) @ operands.k
    return replace(product, shift=shift, slack=product.slack + errors.unjudged_gradients)


def _sums_over_rows(errors: RowErrors) -> dict[str, _Sum]:
    problem = errors.rows.operands.problem
    summation = errors.rows.precision.sum_error(problem.heads // problem.kv_heads * problem.q_len)
    sums = {}
    if "dk" in problem.gradients:
        sums["dk"] = _dk(errors, summation)
    if "dv" in problem.gradients:
        sums["dv"], sums["dv_sum"] = _dv(errors, summation)
    if "dmask" in problem.gradients:
        sums["dmask"] = _dmask(errors)
    if "dsinks" in problem.gradients:
        sums["dsinks"] = _dsinks(errors)
    return sums


def _dk(errors: RowErrors, summation: float) -> _Sum:
    rows, scale = errors.rows, errors.rows.operands.scale
    product = _product(
        errors,
        scale * rows.through_softcap(rows.ds).mT,
        rows.q,
        errors.q_squares,
        variance=scale**2 * (errors.ds_variance + errors.ds_shift.square()).mT,
        shared=scale * rows.through_softcap(errors.ds_shared).mT,
        slack=(errors.ds_slack(abs(scale)) + summation * (scale * rows.ds).abs()).mT,
    )
    unjudged = errors.unjudged_gradients.amax(-2, keepdim=True)
    shift = scale * rows.through_softcap(errors.ds_shift).mT @ rows.q
    return replace(product, shift=shift, slack=product.slack + unjudged)


def _dv(errors: RowErrors, summation: float) -> tuple[_Sum, _Sum]:
    """Returns dV, and its sum over the keys."""
    rows, precision = errors.rows, errors.rows.precision
    noise = rows.dropped(errors.rebuilt_weight)
    slack = errors.lost_weight + summation * rows.kept_p
    unjudged = errors.unjudged_gradients.amax(-2, keepdim=True)

    def product(p: Tensor, noise: Tensor, slack: Tensor) -> _Sum:
        squares, variance = errors.grad_out_squares, noise.square().mT
        total = _product(errors, p.mT, rows.grad_out, squares, variance=variance, shared=noise.mT, slack=slack.mT)
        of_dropout = errors.dropout_factor * total.value.abs() if rows.operands.dropout else 0.0
        return replace(total, slack=total.slack + unjudged + of_dropout)

    dv = product(rows.kept_p, noise, slack)
    dv_sum = product(*(each.sum(-1, keepdim=True) for each in (rows.kept_p, noise, slack)))
    # Each element of dV is rounded for itself, before the sum.
    own_roundings = (rows.operands.key_copies.mT * dv.squares).sum(-2, keepdim=True) + dv_sum.squares
    own_underflow = 2 * precision.underflow * rows.operands.problem.kv_len * -(-rows.q.shape[-2] // ROWS_PER_ROUNDING)
    return dv, replace(dv_sum, squares=own_roundings, slack=dv_sum.slack + own_underflow)


def _dmask(errors: RowErrors) -> _Sum:
    """The mask's gradient is dS, summed over the dims along which the mask is broadcast."""
    rows, problem = errors.rows, errors.rows.operands.problem
    shape = problem.shape("mask")
    terms = problem.batch * problem.heads * problem.q_len * problem.kv_len // torch.Size(shape).numel()

    def summed(by_score: Tensor) -> Tensor:
        if shape[-2:-1] in ((), (1,)):
            return by_score.flatten(1, 2).sum_to_size(shape)
        total = by_score.new_zeros(shape)
        total[..., rows.rows, :] = by_score.flatten(1, 2).sum_to_size(total[..., rows.rows, :].shape)
        return total

    slack = errors.ds_slack(1) + rows.precision.sum_error(terms) * rows.ds.abs() + errors.unjudged_gradients
    variance = errors.ds_variance * rows.operands.key_copies + errors.ds_shift.square()
    return _Sum(*map(summed, (rows.ds, rows.ds.square(), variance, errors.ds_shared, errors.ds_shift, slack)))


def _dsinks(errors: RowErrors) -> _Sum:
    """A sink is a key whose value is 0, so its gradient is dS with a dP of 0, summed over the batch and the rows."""
    rows, problem, precision = errors.rows, errors.rows.operands.problem, errors.rows.precision
    assert rows.sink_p is not None
    terms, from_delta = -rows.sink_p * rows.delta, rows.sink_p * errors.delta
    from_weight = terms * errors.lse.hypot(errors.lse.new_tensor(precision.unit))
    slack = precision.sum_error(problem.batch * problem.q_len) * terms.abs() + errors.unjudged_gradients
    slack += (rows.sink_p.clamp(max=precision.underflow) + FLUSH) * rows.delta.abs() + precision.underflow
    # The errors of delta have random signs, unless the rows of grad_out are alike.
    aligned = from_delta * bool(problem.grad_out_repeats or problem.grad_out_overlap)
    parts = (terms, terms.square(), from_weight.square() + from_delta.square(), from_weight, aligned, slack)
    return _Sum(*(each.flatten(1, 2).sum_to_size(problem.shape("sinks")) for each in parts))


def _unbiased(value: Tensor, noise: Tensor, slack: Tensor | float) -> Expected:
    return Expected(value, noise, torch.zeros_like(value) + slack, torch.zeros_like(value))


def _lse(errors: RowErrors) -> Expected:
    rows, (noise, slack) = errors.rows, errors.returned_lse()
    has_no_terms = rows.empty & (rows.sink_p is None)
    is_a_convention = rows.padding | (rows.empty & (rows.interpretation.conventions.empty_rows != "zeros"))
    return _unbiased(rows.lse.masked_fill(has_no_terms, -math.inf), noise, slack.masked_fill(is_a_convention, math.inf))


def _scores(errors: RowErrors) -> Expected:
    rows, stage = errors.rows, errors.rows.operands.problem.axis("scores")
    unit, underflow = rows.precision.unit, 2 * rows.precision.underflow
    if stage == "weights":
        noise = errors.weight.hypot(rows.p * (errors.weight.sum(-1, keepdim=True) + 2 * unit))
        return _unbiased(rows.p, noise, rows.p * rows.precision.sum_error(rows.p.shape[-1]) + underflow)
    value = {"raw": rows.uncapped, "capped": rows.logits, "masked": rows.scores}[stage]
    noise = errors.logit.hypot(unit * value).hypot(unit * rows.uncapped)
    return _unbiased(value, noise.masked_fill(value == -math.inf, 0), underflow)


def _returned_operands(operands: Operands, precision: Precision) -> dict[str, Expected]:
    """The present K and V, and the rotated Q and K. What is only copied must be exact."""
    found = {}
    for output, name in operands.problem.side_outputs.items():
        if name in "qkv":
            value = getattr(operands, name).flatten(1, 2)
            size = operands.rotated_sizes.get(name, torch.zeros_like(value)).reshape(value.shape)
            noise = precision.unit * size.hypot(value) * (size > 0)
            found[output] = _unbiased(value, noise, 3 * precision.underflow * size.sign() + sys.float_info.min)
    return found
