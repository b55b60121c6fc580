"""The reference's outputs, each element with the error that a correct kernel may have. docs/verdict.md derives it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sdpa_harness.oracle.precision import Precision
from sdpa_harness.oracle.reference import Operands, Reading, Rows

FORWARD_MARGIN = 2
BACKWARD_MARGIN = 4
_LARGEST_EXPONENT = 50.0  # beyond it an error says nothing more, and its square could overflow


@dataclass(frozen=True)
class Expected:
    value: Tensor
    budget: Tensor  # infinite where anything goes


@dataclass(frozen=True)
class Expectation:
    tensors: dict[str, Expected]
    has_padding_rows: bool


def expect(operands: Operands, reading: Reading) -> Expectation:
    problem, precision = operands.problem, operands.precision
    group = problem.heads // problem.kv_heads
    copies = _copies_of_each_key(operands.k)
    by_rows: dict[str, list[Expected]] = {"out": [], "dq": []}
    by_keys = {
        name: _Product(precision, group * problem.q_len, group * -(-problem.q_len // 32)) for name in ("dk", "dv")
    }
    has_padding_rows = False

    for rows in operands.blocks(reading):
        errors = _RowErrors(rows, copies)
        has_padding_rows |= bool(rows.padding.any())
        by_rows["out"].append(Expected(rows.out, FORWARD_MARGIN * errors.out() + errors.undefined))
        if "q" in problem.grads:
            by_rows["dq"].append(errors.dq())
        if "k" in problem.grads:
            errors.add_to_dk(by_keys["dk"])
        if "v" in problem.grads:
            errors.add_to_dv(by_keys["dv"])

    tensors = {}
    for name in ("out", *(f"d{tensor}" for tensor in problem.grads)):
        if name in by_rows:
            value = torch.cat([block.value for block in by_rows[name]], dim=-2).flatten(1, 2)
            budget = torch.cat([block.budget for block in by_rows[name]], dim=-2).flatten(1, 2)
        else:
            # Kernels round each head's share before they add up a group, so the shares' errors add too.
            shares = by_keys[name].total()
            value, budget = shares.value.sum(2), shares.budget.sum(2)
        tensors[name] = Expected(value, budget)
    return Expectation(tensors, has_padding_rows)


def _copies_of_each_key(k: Tensor) -> Tensor:
    """Equal keys get equal rounding errors, which do not average out."""
    signature = (k * torch.arange(2, k.shape[-1] + 2, device=k.device, dtype=k.dtype).log()).sum(-1)
    ordered = signature.sort().values
    copies = torch.searchsorted(ordered, signature, right=True) - torch.searchsorted(ordered, signature)
    return copies.unsqueeze(-2).double()


class _Product:
    """A gradient `left @ right`, summed over `terms` in parts and rounded to the dtype up to `roundings` times."""

    def __init__(self, precision: Precision, terms: int, roundings: int) -> None:
        self._precision, self._terms, self._roundings = precision, terms, roundings
        self._sums: dict[str, Tensor] = {}

    def add(self, left: Tensor, right: Tensor, *, noise: Tensor, slack: Tensor, drift: Tensor) -> None:
        """`noise` and `slack` are errors of `left` that do and do not average out; `drift` is one of the product."""
        parts = {
            "value": left @ right,
            "squares": left.square() @ right.square(),
            "noise": noise.square() @ right.square(),
            "slack": (slack + self._precision.sum_error(self._terms) * left.abs()) @ right.abs(),
            "drift": drift,
        }
        self._sums = {name: self._sums.get(name, 0) + part for name, part in parts.items()}

    def total(self) -> Expected:
        sums, precision = self._sums, self._precision
        rounding = precision.unit * (1 + math.sqrt(self._roundings)) * (sums["value"].abs() + sums["squares"].sqrt())
        error = rounding + 2 * sums["noise"].sqrt() + sums["slack"] + sums["drift"].abs()
        return Expected(sums["value"], BACKWARD_MARGIN * (error + self._roundings * precision.tiny))


class _RowErrors:
    """Follows a fused kernel's roundings through one block of rows."""

    def __init__(self, rows: Rows, copies: Tensor) -> None:
        self._rows, self._copies = rows, copies
        self._k, self._v, self._scale = rows.operands.k, rows.operands.v, rows.operands.scale
        self._problem, self._precision = rows.operands.problem, rows.operands.precision
        unjudged = rows.empty & (rows.reading.conventions.empty_rows == "undefined")
        self.undefined = torch.zeros_like(rows.lse).masked_fill(unjudged, math.inf)

    @cached_property
    def _score(self) -> Tensor:
        """Absolute error of a score, which is the relative error of its weight."""
        rows, precision = self._rows, self._precision
        prescaling = precision.unit * (rows.q.square() @ self._k.square().mT).sqrt()
        dot = precision.dot_error(self._problem.head_dim) * (rows.q.abs() @ self._k.abs().mT)
        error = abs(self._scale) * (prescaling + dot) + 2 * precision.accumulator * rows.scores.abs()
        return error.masked_fill((rows.p == 0) | rows.empty, 0).clamp(max=_LARGEST_EXPONENT)

    @cached_property
    def _weight_slack(self) -> Tensor:
        """What a weight loses to underflow and to summation."""
        p, precision = self._rows.p, self._precision
        underflow = torch.minimum(p, precision.underflow * p.amax(-1, keepdim=True))
        return underflow + precision.sum_error(self._problem.kv_len) * p + precision.flush

    @cached_property
    def _mass(self) -> Tensor:
        return self._copies * self._rows.p.square()

    def out(self) -> Tensor:
        out, v, precision = self._rows.out, self._v, self._precision
        moved = self._mass * self._score.square()
        spread = moved @ v.square() - 2 * out * (moved @ v) + out.square() * moved.sum(-1, keepdim=True)
        variance = precision.unit**2 * (self._mass @ v.square()) + spread.clamp(min=0)
        return 2 * precision.unit * out.abs() + 2 * variance.sqrt() + self._weight_slack @ v.abs() + precision.tiny

    @cached_property
    def _lse(self) -> Tensor:
        rows, precision = self._rows, self._precision
        inherited = (rows.p * self._score).sum(-1, keepdim=True)
        return inherited + 2 * precision.accumulator * rows.lse.abs() + precision.sum_error(self._problem.kv_len)

    @cached_property
    def _rebuilt_weight(self) -> Tensor:
        """Relative error of a weight that the backward rebuilds from the log-sum-exp."""
        return self._precision.unit + (self._score + self._lse).clamp(max=_LARGEST_EXPONENT).expm1()

    @cached_property
    def _delta(self) -> Tensor:
        """Error of the row sum of grad_out * out, which kernels take from the rounded output."""
        rows, precision = self._rows, self._precision
        terms = rows.grad_out * rows.out
        weights = self._mass * ((precision.unit * rows.dp).square() + (self._score * rows.dp_centered).square())
        variance = precision.unit**2 * terms.square().sum(-1, keepdim=True) + weights.sum(-1, keepdim=True)
        summation = precision.sum_error(self._problem.v_dim) * terms.abs() + precision.tiny * rows.grad_out.abs()
        slack = (self._weight_slack * rows.dp.abs()).sum(-1, keepdim=True) + summation.sum(-1, keepdim=True)
        return 2 * precision.unit * rows.delta.abs() + 2 * variance.sqrt() + slack

    @cached_property
    def _ds_noise(self) -> Tensor:
        rows = self._rows
        dp = self._precision.dot_error(self._problem.v_dim) * (rows.grad_out.abs() @ self._v.abs().mT)
        return rows.ds.abs() * self._rebuilt_weight + rows.p * dp

    @cached_property
    def _ds_slack(self) -> Tensor:
        """Underflow of dS, which a kernel may round before or after it applies the scale."""
        rows, precision, scale = self._rows, self._precision, abs(self._scale)
        underflow = (scale * rows.ds.abs()).clamp(max=precision.underflow * max(scale, 1))
        return underflow + scale * precision.flush * (1 + rows.dp_centered.abs())

    def dq(self) -> Expected:
        rows, scale, keys = self._rows, abs(self._scale), self._problem.kv_len
        product = _Product(self._precision, keys, -(-keys // 512))
        ds = self._scale * rows.ds
        drift = scale * self._delta * (rows.p @ self._k).abs() + self._lse * (ds @ self._k).abs() + self.undefined
        product.add(ds, self._k, noise=scale * self._ds_noise * self._copies.sqrt(), slack=self._ds_slack, drift=drift)
        return product.total()

    def add_to_dk(self, product: _Product) -> None:
        rows, scale = self._rows, abs(self._scale)
        shift = scale * rows.p * self._delta
        drift = shift.mT @ rows.q + self.undefined.amax(-2, keepdim=True)
        noise = scale * self._ds_noise + shift
        product.add(self._scale * rows.ds.mT, rows.q, noise=noise.mT, slack=self._ds_slack.mT, drift=drift)

    def add_to_dv(self, product: _Product) -> None:
        p, precision = self._rows.p, self._precision
        slack = p.clamp(max=precision.underflow) + precision.flush
        drift = self.undefined.amax(-2, keepdim=True)
        product.add(p.mT, self._rows.grad_out, noise=(p * self._rebuilt_weight).mT, slack=slack.mT, drift=drift)
