"""The error budget: each output of the reference, with the error that a correct kernel may have in each element.

`rounding` gives the errors of the intermediates, and this module adds them up. docs/verdict.md has the outline.
`noise` is independent errors, which add in squares, and `slack` is errors that add linearly. `unit` is the unit
roundoff. As in FlashAttention, P is the softmax weights, dS the scores' gradient, and delta = rowsum(grad_out * out).
A padding row is one whose additive mask is hugely negative for every key.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from sdpa_harness.oracle.conventions import FLUSH, FORMATS, Precision
from sdpa_harness.oracle.reference import Interpretation, Operands, Rows
from sdpa_harness.oracle.rounding import TRUNCATIONS, RowErrors

# The budget is this many times the noise. A rounding counts as its largest error, which is 2.4 times its rms, so that
# is over nine standard deviations: a correct kernel stays within it on billions of elements.
MARGIN = 4
# A kernel may keep dQ in the inputs' dtype between blocks of keys, and dK and dV between blocks of rows. These are the
# block sizes of torch's fused CPU kernel, which does so.
KEYS_PER_ROUNDING = 512
ROWS_PER_ROUNDING = 32


@dataclass(frozen=True)
class Expected:
    """The right value of one tensor, and the error allowed in each element."""

    value: Tensor
    noise: Tensor  # Independent errors, which add in squares.
    slack: Tensor  # Errors that add linearly. The slack is infinite where any answer is right.
    allowed_bias: Tensor  # All elements together may err this far toward or away from zero, beyond the slack.

    @cached_property
    def budget(self) -> Tensor:
        return MARGIN * self.noise + self.slack

    def mapped(self, function: Callable[..., Tensor], *arguments: int) -> "Expected":
        return Expected(*(function(getattr(self, field.name), *arguments) for field in fields(self)))


@dataclass(frozen=True, eq=False)
class Expectation:
    """All that is expected of a problem's outputs."""

    tensors: dict[str, Expected]  # The outputs, and also `weights_sum` (out for V = 1) and `dv_sum` (dV over keys).
    has_padding_rows: bool
    ordinary_rows: Tensor  # These rows give a key some weight, and are not padding.
    top_keys: Tensor  # Each row gives its largest weight to this key.


@dataclass(frozen=True)
class _Sum:
    """A gradient as a sum of terms, and its errors. Parts of one sum add field by field."""

    value: Tensor
    squares: Tensor  # The sum of the squared terms.
    variance: Tensor  # The variance of the terms' errors, if they are independent.
    shared: Tensor  # The sum of those errors, if they all have one direction.
    shift: Tensor  # The same sum for the error that comes from delta.
    slack: Tensor
    from_scale: Tensor  # How far the sum moves, with its sign, if the scale of the scores is too large by one unit.

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def expected(self, precision: Precision, roundings: int) -> Expected:
        rounding = roundings * precision.unit**2 * (self.value.square() + self.squares)
        noise = (rounding + self.variance + self.shared.square() + self.shift.square()).sqrt()
        slack = self.slack + 2 * roundings * precision.underflow + TRUNCATIONS * precision.shrink * self.value.abs()
        # A rounded scale, or products that all shrink, change a gradient through the weights and also as a factor.
        return Expected(self.value, noise, slack, self.from_scale.abs() + precision.unit * self.value.abs())


def expect(operands: Operands, interpretation: Interpretation, keep: Tensor | None = None) -> Expectation:
    """Computes the reference and the budget. `keep` marks the weights that dropout kept."""
    problem, precision = operands.problem, Precision.of(operands.problem, interpretation.conventions)
    by_row: dict[str, Tensor] = {}
    outputs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    sums: dict[str, _Sum] = {}

    for rows in operands.blocks(interpretation, keep):
        errors = RowErrors(rows)
        ordinary = ~(rows.padding | rows.empty) & (rows.p > 0).any(-1, keepdim=True)
        top_keys = rows.p.argmax(-1, keepdim=True)
        _store(by_row, rows, padding=rows.padding, ordinary=ordinary, top_keys=top_keys)
        block = {"out": _out(errors), "weights_sum": _weights_sum(errors)}
        if "scores" in problem.side_outputs:
            block["scores"] = _scores(errors)
        if problem.lse:
            block["lse"] = _lse(errors)
        if "dq" in problem.gradients:
            block["dq"] = _dq(errors).expected(precision, -(-problem.kv_len // KEYS_PER_ROUNDING))
        for name, expected in block.items():
            _store(outputs[name], rows, **vars(expected))
        for name, part in _sums_over_rows(errors):
            sums[name] = sums[name] + part if name in sums else part

    tensors = {name: Expected(**parts) for name, parts in outputs.items()} | _returned_operands(operands, precision)
    roundings = problem.heads // problem.kv_heads * -(-problem.q_len // ROWS_PER_ROUNDING)
    for name, total in sums.items():
        if name in ("dmask", "dsinks"):
            coarser = replace(precision, unit=max(precision.unit, FORMATS[problem.dtype_of(name[1:])].unit))
            tensors[name] = total.expected(coarser, 2)
        else:
            # Kernels round each head's share before they add up a group, so the shares' errors add too.
            tensors[name] = total.expected(precision, roundings).mapped(Tensor.sum, 2)
    if problem.broadcast != "none":  # The errors add over a broadcast too.
        for name in tensors.keys() & {"dq", "dk", "dv", "dv_sum"}:
            shape = (*problem.shape(name[1])[:2], *tensors[name].value.shape[2:])
            tensors[name] = tensors[name].mapped(Tensor.sum_to_size, *shape)
    return Expectation(tensors, bool(by_row["padding"].any()), by_row["ordinary"], by_row["top_keys"])


def _store(whole: dict[str, Tensor], rows: Rows, **blocks: Tensor) -> None:
    """Copies blocks of rows into whole tensors of rank 4. Separate blocks would pin gigabytes of freed heap."""
    for name, grouped in blocks.items():
        block = grouped.flatten(1, 2)
        if name not in whole:
            whole[name] = block.new_empty(*block.shape[:2], rows.operands.problem.q_len, block.shape[3])
        whole[name][:, :, rows.rows] = block


def _out(errors: RowErrors) -> Expected:
    rows, v, moved, precision = errors.rows, errors.rows.operands.v, errors.moved_weights, errors.rows.precision
    kept = rows.dropped(moved)
    # The sum over keys of moved * (V - out)^2, multiplied out so that it needs only matrix products.
    spread = rows.dropped(kept) @ v.square() - 2 * rows.out * (kept @ v)
    spread += rows.out.square() * moved.sum(-1, keepdim=True)
    variance = errors.row_factor * rows.out.square() + errors.rounded_weights @ errors.v_squares + spread.clamp(min=0)

    # Adding a zero is exact, which keeps the budget tight for a sparse V in long rows.
    numerator = precision.sum_error((v != 0).sum(-2, keepdim=True).double()) * (rows.kept_p @ v.abs())
    denominator = precision.sum_error(rows.operands.problem.kv_len) * rows.out.abs()
    # An underflow may come in a partial output, and again in the final one.
    slack = numerator + denominator + errors.lost_weight @ v.abs() + 2 * precision.underflow
    if rows.operands.dropout:
        slack += errors.dropout_factor * rows.out.abs()
    if precision.flush:
        slack += rows.kept_p @ errors.flushed(v)
    slack += TRUNCATIONS * precision.shrink * rows.out.abs()

    change_with_scale = (rows.kept_p * rows.centered_logits) @ v
    equal_weights = rows.padding | rows.empty  # Equal weights all round the same way.
    allowed_bias = precision.unit * (change_with_scale.abs() + rows.out.abs() * equal_weights)
    return Expected(rows.out, variance.sqrt(), slack + errors.unjudged_out, allowed_bias)


def _weights_sum(errors: RowErrors) -> Expected:
    """The output when V is 1."""
    rows = errors.rows
    of_keys = 1 if rows.sink_p is None else errors.keys_share
    variance = errors.row_factor * of_keys**2 + errors.rounded_weights.sum(-1, keepdim=True)
    slack = 2 * errors.weight_slack.sum(-1, keepdim=True) + TRUNCATIONS * rows.precision.shrink * of_keys
    slack = slack.masked_fill(rows.padding | rows.empty, math.inf)
    return unbiased(rows.kept_p.sum(-1, keepdim=True), variance.sqrt(), slack)


def _product(
    errors: RowErrors,
    left: Tensor,
    right: Tensor,
    squares: Tensor,
    variance: Tensor,
    shared: Tensor,
    slack: Tensor,
    from_scale: Tensor,
) -> _Sum:
    """Returns `left @ right` with its errors. `squares` are those of `right`, and the rest are the errors of `left`."""
    value = left @ right
    slack = slack @ right.abs() + (left.abs() @ errors.flushed(right) if errors.rows.precision.flush else 0)
    shift = torch.zeros_like(value)
    return _Sum(value, left.square() @ squares, variance @ squares, shared @ right, shift, slack, from_scale @ right)


def _dq(errors: RowErrors) -> _Sum:
    rows, operands = errors.rows, errors.rows.operands
    scale, summation = operands.scale, rows.precision.sum_error(operands.problem.kv_len)
    ds, shared, shift = (scale * rows.through_softcap(each) for each in (rows.ds, errors.ds_shared, errors.ds_shift))
    variance = scale**2 * errors.ds_variance * operands.key_copies
    slack = errors.ds_slack(abs(scale)) + summation * (scale * rows.ds).abs()
    product = _product(
        errors, ds, operands.k, errors.k_squares, variance, shared, slack, scale * errors.dlogits_from_scale
    )
    return replace(product, shift=shift @ operands.k, slack=product.slack + errors.unjudged_gradients)


def _sums_over_rows(errors: RowErrors) -> Iterator[tuple[str, _Sum]]:
    """Yields a block's share of each gradient that sums over all rows."""
    problem = errors.rows.operands.problem
    summation = errors.rows.precision.sum_error(problem.heads // problem.kv_heads * problem.q_len)
    if "dk" in problem.gradients:
        yield "dk", _dk(errors, summation)
    if "dv" in problem.gradients:
        yield from zip(("dv", "dv_sum"), _dv(errors, summation), strict=True)
    if "dmask" in problem.gradients:
        yield "dmask", _dmask(errors)
    if "dsinks" in problem.gradients:
        yield "dsinks", _dsinks(errors)


def _dk(errors: RowErrors, summation: float) -> _Sum:
    rows, scale = errors.rows, errors.rows.operands.scale
    ds, shared, shift = (scale * rows.through_softcap(each).mT for each in (rows.ds, errors.ds_shared, errors.ds_shift))
    variance = scale**2 * (errors.ds_variance + errors.ds_shift.square()).mT
    slack = (errors.ds_slack(abs(scale)) + summation * (scale * rows.ds).abs()).mT
    product = _product(
        errors, ds, rows.q, errors.q_squares, variance, shared, slack, scale * errors.dlogits_from_scale.mT
    )
    unjudged = errors.unjudged_gradients.amax(-2, keepdim=True)
    return replace(product, shift=shift @ rows.q, slack=product.slack + unjudged)


def _dv(errors: RowErrors, summation: float) -> tuple[_Sum, _Sum]:
    """Returns dV, and its sum over the keys."""
    rows, precision = errors.rows, errors.rows.precision
    noise = rows.dropped(errors.rebuilt_weight)
    slack = errors.lost_weight + summation * rows.kept_p
    unjudged = errors.unjudged_gradients.amax(-2, keepdim=True)

    def product(p: Tensor, noise: Tensor, slack: Tensor, from_scale: Tensor) -> _Sum:
        of_weights = (each.mT for each in (noise.square(), noise, slack, from_scale))
        total = _product(errors, p.mT, rows.grad_out, errors.grad_out_squares, *of_weights)
        of_dropout = errors.dropout_factor * total.value.abs() if rows.operands.dropout else 0.0
        return replace(total, slack=total.slack + unjudged + of_dropout)

    by_score = (rows.kept_p, noise, slack, rows.dropped(errors.p_from_scale))
    dv = product(*by_score)
    dv_sum = product(*(each.sum(-1, keepdim=True) for each in by_score))
    # Each element of dV is rounded separately, before the sum.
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
    parts = (rows.ds, rows.ds.square(), variance, errors.ds_shared, errors.ds_shift, slack, errors.ds_from_scale)
    return _Sum(*map(summed, parts))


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
    from_scale = torch.zeros_like(terms)  # Only the test for bias needs it, and that leaves this gradient out.
    parts = (terms, terms.square(), from_weight.square() + from_delta.square(), from_weight, aligned, slack, from_scale)
    return _Sum(*(each.flatten(1, 2).sum_to_size(problem.shape("sinks")) for each in parts))


def unbiased(value: Tensor, noise: Tensor, slack: Tensor | float) -> Expected:
    return Expected(value, noise, torch.zeros_like(value) + slack, torch.zeros_like(value))


def _lse(errors: RowErrors) -> Expected:
    """The log-sum-exp as an output in float32. A kernel may sum the weights after it has rounded them."""
    rows = errors.rows
    from_scale = rows.precision.unit * (rows.p * rows.logits).sum(-1, keepdim=True) / 2  # The scale may be rounded.
    noise = errors.lse.hypot(from_scale).hypot(errors.rounded_weights.sum(-1, keepdim=True).sqrt())
    slack = 2 * torch.finfo(torch.float32).eps * (1 + rows.lse.abs()) + errors.lost_weight.sum(-1, keepdim=True)
    has_no_terms = rows.empty & (rows.sink_p is None)
    is_a_convention = rows.padding | (rows.empty & (rows.interpretation.conventions.empty_rows != "zeros"))
    return unbiased(rows.lse.masked_fill(has_no_terms, -math.inf), noise, slack.masked_fill(is_a_convention, math.inf))


def _scores(errors: RowErrors) -> Expected:
    rows, stage = errors.rows, errors.rows.operands.problem.axis("scores")
    unit, underflow = rows.precision.unit, 2 * rows.precision.underflow
    if stage == "weights":
        noise = errors.weight.hypot(rows.p * (errors.weight.sum(-1, keepdim=True) + 2 * unit))
        return unbiased(rows.p, noise, rows.p * rows.precision.sum_error(rows.p.shape[-1]) + underflow)
    value = {"raw": rows.uncapped, "capped": rows.logits, "masked": rows.scores}[stage]
    noise = errors.logit.hypot(unit * value).hypot(unit * rows.uncapped)
    return unbiased(value, noise.masked_fill(value == -math.inf, 0), underflow)


def _returned_operands(operands: Operands, precision: Precision) -> dict[str, Expected]:
    """The updated KV cache, and Q and K after rotary embedding. What is only copied must be exact."""
    found = {}
    for output, name in operands.problem.side_outputs.items():
        if name in "qkv":
            value = getattr(operands, name).flatten(1, 2)
            size = operands.rotated_sizes.get(name, torch.zeros_like(value)).reshape(value.shape)
            noise = precision.unit * size.hypot(value) * (size > 0)
            found[output] = unbiased(value, noise, 3 * precision.underflow * size.sign() + sys.float_info.min)
    return found
