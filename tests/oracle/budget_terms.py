"""The terms of the error budget, a way to scale one of them, and correct kernels that come close to them."""

import contextlib
import inspect
import textwrap
import types

import torch

from sdpa_harness.oracle import budget
from sdpa_harness.oracle.aggregates import Aggregates
from sdpa_harness.oracle.expected import Expected
from sdpa_harness.oracle.rounding import RowErrors as R
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.selftest.variants import VARIANTS

# Each term is an expression in a function. Where a factor in front of it would not do, a third entry says how to scale.
TERMS = {
    "margin": (Expected.budget, "MARGIN", "(4 * {0} or 1)"),
    "scaled operands": (R.logit, "precision.unit * (self.q_squares @ self.k_squares.mT).sqrt()"),
    "underflow of operands": (R._squares, "min(underflow, 1e30)"),
    "resolution of a scaled format": (R._squares, "precision.floor * whole.abs().max()"),
    "rotated operands": (R.__init__, 'sizes["q"][..., rows.rows, :].square()'),
    "equal features": (R.logit, "coherent * (uniform_q | uniform_k.mT)"),
    "dot product": (R.logit, "self._dot(rows.q, self._operands.k)"),
    "rounded softcap": (R.logit, "precision.unit * rows.logits"),
    "tanh": (R.logit, "2 * precision.accumulator * cap"),
    "unfused product": (R.logit, "2 * precision.unit * rows.uncapped"),
    "unfused softmax": (R.score, "precision.unit * rows.scores.hypot(rows.log_p.abs() + 1)"),
    "adding the mask": (R.score, "2 * precision.accumulator * rows.scores.abs()"),
    "rounded scale": (R.score, "precision.unit * rows.centered_logits.abs() / 2"),
    "rounded mask": (R.score, "precision.unit * rows.bias"),
    "near ties": (R.weight, "others_shrink.masked_fill(self.rows.empty, 0)"),
    "underflow of weights": (R.lost_weight, "precision.operand_underflow + precision.floor"),
    "rounded weights": (R._rounded_weights, "self._precision.unit * self.rows.kept_p"),
    "equal keys": (R.__init__, "rows.operands.key_copies", "(1 + {0} * (rows.operands.key_copies - 1))"),
    "rounded output": (R._row_factor, "2 * self._precision.unit**2"),
    "merged splits": (R._row_factor, "2 * self._precision.accumulator * self.rows.lse"),
    "moved weights": (R.out, "spread.clamp(min=0)"),
    "sum of the numerator": (R.out, "rows.kept_p @ v.abs()"),
    "sum of the denominator": (R.out, "precision.sum_error(self._problem.kv_len)"),
    "underflow of the output": (R.out, "2 * precision.underflow"),
    "log-sum-exp from the scores": (R.lse, "self._log_total(REACH * self.score).clamp(min=0)"),
    "rounded log-sum-exp": (R.lse, "2 * precision.accumulator * rows.lse.abs()"),
    "sum of the log-sum-exp": (R.lse, "precision.sum_error(self._problem.kv_len)"),
    "rounded rebuilt weights": (R.rebuilt_weight, "self._precision.unit * self.rows.p"),
    "dot product of dP": (R._dp, "self._dot(rows.grad_out, self._operands.v)"),
    "operands of dP": (R._dp, "(self.grad_out_squares @ self.v_squares.mT).sqrt()"),
    "noise of delta": (R.delta, "(variance + by_key.sum(-1, keepdim=True)).sqrt()"),
    "slack of delta": (R.delta, "slack / 2"),
    "rounded shift of dS": (R.ds_variance, "self._precision.unit * self.ds_shift"),
    "slope of the softcap": (R.ds_variance, "2 * self.score / cap"),
    "underflow of dS": (R.ds_slack, "precision.operand_underflow * max(scale, 1)"),
    "dS from underflowed weights": (R.ds_slack, "rows.p.clamp(max=precision.underflow)"),
    "rounded running sums": (budget._Sum.expected, "roundings * precision.unit**2"),
    "independent errors of terms": (budget._Sum.expected, "self.variance"),
    "aligned errors of terms": (budget._Sum.expected, "self.shared.square()"),
    "shift of terms by delta": (budget._Sum.expected, "self.shift.square()"),
    "underflow of gradients": (budget._Sum.expected, "2 * roundings * precision.underflow"),
    "sum over keys": (budget._dq, "summation * (scale * rows.ds).abs()"),
    "sum over rows": (
        budget._sums_over_rows,
        "errors.rows.precision.sum_error(problem.heads // problem.kv_heads * problem.q_len)",
    ),
    "rounded ALiBi": (R.score, "precision.unit * rows.alibi"),
    "ALiBi by key": (R.score, "precision.accumulator * self._operands.slopes * span"),
    "share of a sink": (R._row_factor, "self._moved_share"),
    "log-sum-exp of rounded weights": (R.returned_lse, "self._rounded_weights.sum(-1, keepdim=True).sqrt()"),
    "log-sum-exp in float32": (R.returned_lse, "2 * torch.finfo(torch.float32).eps"),
    "sinks' gradient from delta": (budget._dsinks, "rows.sink_p * errors.delta"),
    "sinks' gradient from their weights": (budget._dsinks, "errors.lse.hypot(errors.lse.new_tensor(precision.unit))"),
    "equal terms": (R._dot, "equal_terms * terms / 2"),
    "truncated output": (R.out, "TRUNCATIONS * precision.shrink"),
    "truncated gradients": (budget._Sum.expected, "TRUNCATIONS * precision.shrink"),
    "unfused dP": (R._dp, "precision.unit * rows.dp"),
    "second underflow of an unfused dS": (R.ds_slack, "(2 * (size + inherited)).clamp(max=precision.underflow)"),
    "bias of a fast exp": (Aggregates.__init__, "_BIAS_OF_EXP * unit"),
    "bias by a rounded scale": (Aggregates.__init__, "expected.allowed_bias + expected.slack"),
    "bias by chance": (Aggregates.__init__, "allowed + chance", "allowed + {0} * chance"),
    "rms of all roundings": (Aggregates.__init__, "_NOISE_FLOOR"),
    "rms by chance": (Aggregates.__init__, "_SIGMAS * _RMS_OF_A_ROUNDING / math.sqrt(2 * rows)"),
}


@contextlib.contextmanager
def rewritten(function, old, new):
    function = getattr(function, "func", function)  # A cached property holds its function.
    source, before = textwrap.dedent(inspect.getsource(function)), function.__code__
    assert source.count(old) == 1, f"{function.__name__} no longer holds {old}"
    constants = compile(source.replace(old, new), before.co_filename, "exec").co_consts
    function.__code__ = next(each for each in constants if isinstance(each, types.CodeType))
    try:
        yield
    finally:
        function.__code__ = before


def scaled(term, factor):
    function, expression, *template = TERMS[term]
    return rewritten(function, expression, template[0].format(factor) if template else f"({factor} * ({expression}))")


class MergesByLogSumExp(Tiled):
    def combine(self, call, parts):
        outs, peaks, totals = map(torch.stack, zip(*parts, strict=True))
        each = peaks + totals.log()
        whole = each.logsumexp(0)
        return (outs * (each - whole).exp().nan_to_num()).sum(0), whole, torch.ones_like(whole)


KERNELS = {
    **VARIANTS,
    "merges-by-lse": MergesByLogSumExp(key_block=8, splits=4),
}


def outputs_of(kernel, case):
    inputs = case.inputs()
    out = KERNELS[kernel](inputs.q, inputs.k, inputs.v, **inputs.options)
    gradients = torch.autograd.grad(out, list(inputs.leaves.values()), inputs.grad_out) if inputs.leaves else ()
    return {"out": out.detach(), **dict(zip(inputs.leaves, gradients, strict=True))}
