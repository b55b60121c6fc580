"""Compares an attention kernel's outputs with the float64 reference, and describes each fault as a Finding.

`check_form` tests an output's type and shape, and `compare` tests its numbers against the budget (the error that
rounding can explain). The budget has `noise`, which adds in squares, and `slack`, which adds linearly.
Callers start at `Oracle`, which compares all outputs of one problem (a test case apart from its memory layouts).
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdpa_cases.facts import has_independent_errors
from sdpa_cases.problem import Problem
from sdpa_cases.values import values
from sdpa_harness.devices import read_scalars, reference_device
from sdpa_harness.errors import HarnessFault
from sdpa_harness.oracle.bits import Memo, index_of_largest
from sdpa_harness.oracle.budget import Expectation, Expected, expect
from sdpa_harness.oracle.conventions import FORMATS, Conventions, Precision
from sdpa_harness.oracle.reference import Interpretation, Operands, math_outputs
from sdpa_harness.results.records import Finding, Kind, Picture

_MAX_SCORES_FOR_MATH = 2**24  # MATH keeps several copies of the whole score matrix.
_LSE_OF_NO_KEYS = -1e4  # A log-sum-exp this low stands for -inf.
_MAX_CELLS = 32  # A finding's map of wrong elements has at most this many characters along a dim.
_RMS_OF_A_ROUNDING = 0.42  # This is a share of the largest error, which is what the noise counts.
_SIGMAS = 6  # Chance alone then fails about one comparison in a billion.
_NOISE_FLOOR = 1.5 * _RMS_OF_A_ROUNDING  # This is 1.5 times the rms of a kernel with every rounding in the budget.
_BIAS_OF_EXP = 1 / 4  # Fast approximations of exp err to one side, by up to this share of the unit roundoff.


class Comparison(NamedTuple):
    ratio: float  # This is the largest ratio of error to budget. It is infinite for NaN.
    finding: Finding | None = None


class Aggregates:
    """Tests all of a tensor's errors together, for a bias or a raised rms that no single element shows."""

    def __init__(self, expected: Expected, dtype: torch.dtype, unit: float, *, weighted: bool = True) -> None:
        """`dtype` is the output's. Unless `weighted`, all elements count alike, as in a reproduction script."""
        rounded = expected.value.to(dtype).double()
        self._scale = expected.noise + expected.slack
        if not weighted:
            self._scale = self._scale.square().mean().sqrt().expand_as(expected.value)
        judged = (self._scale < math.inf) & (rounded.abs() < math.inf) & (expected.value != 0)
        self._unjudged: Tensor | None = ~judged
        self._weights = self._only_judged(expected.value / self._scale.square())
        in_each_row, size = judged.sum(-1), self._weights.abs()
        allowed = self._only_judged(size * (expected.allowed_bias + expected.slack)).sum()
        chance = _SIGMAS * _RMS_OF_A_ROUNDING * self._only_judged(size * expected.noise).sum(-1).square().sum().sqrt()
        rows, self._count, self._weighted_squares, bias_limit, bias_of_cast = read_scalars(
            in_each_row.count_nonzero(),
            in_each_row.sum(),
            (self._weights * expected.value).sum(),
            allowed + chance,
            self._only_judged(self._weights * (rounded - expected.value)).sum(),
        )
        self._unjudged = None if self._count == judged.numel() else self._unjudged
        # The errors within one row share their causes, so rows count as the samples.
        self._noise_limit = _NOISE_FLOOR + _SIGMAS * _RMS_OF_A_ROUNDING / math.sqrt(2 * rows) if rows else math.inf
        self._bias_limit = bias_limit + abs(bias_of_cast) + _BIAS_OF_EXP * unit * self._weighted_squares

    def sums(self, error: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what `compare` needs to know of the errors, still on the device."""
        regression = self._only_judged(self._weights * error).sum()
        return regression, torch.linalg.vector_norm(self._only_judged(error / self._scale))

    def compare(self, name: str, regression: float, norm: float) -> Comparison:
        bias = abs(regression) / self._bias_limit if self._weighted_squares else 0.0
        noise = norm / math.sqrt(max(1, self._count)) / self._noise_limit
        if max(bias, noise) <= 1:
            return Comparison(max(bias, noise))
        if bias > noise:
            direction = "large" if regression > 0 else "small"
            excess = abs(regression / self._weighted_squares)
            message = f"{name} is {excess:.3%} too {direction} on average, which is more than rounding can explain"
            return Comparison(bias, Finding("bias", message, tensor=name, ratio=bias))
        message = f"the rms error of {name} is {noise:.3g} times what rounding can explain, though no one element is"
        return Comparison(noise, Finding("noise", message, tensor=name, ratio=noise))

    def limits(self) -> tuple[float, float]:
        """Returns the limits of the relative bias and of the rms error."""
        bias = self._bias_limit / self._weighted_squares if self._weighted_squares else math.inf
        return bias, self._noise_limit * float(self._scale.max())

    def _only_judged(self, tensor: Tensor) -> Tensor:
        """Zeroes the elements that are not judged, in place."""
        return tensor if self._unjudged is None else tensor.masked_fill_(self._unjudged, 0)


def _changes_operators(kind: type) -> bool:
    """Whether a subclass's values may differ from those in its memory."""
    ours = (Tensor, torch.nn.Parameter, *Tensor.__mro__)
    switched_off = torch._C._disabled_torch_function_impl
    return any(
        vars(base).get(hook, switched_off) is not switched_off
        for base in kind.__mro__
        if base not in ours
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def as_plain_tensor(found: Any) -> Any:
    """Converts a subclass that overrides no operator to a plain tensor, so that none of its methods is called."""
    if type(found) is Tensor or not isinstance(found, Tensor) or _changes_operators(type(found)):
        return found
    return Tensor.as_subclass(found, Tensor)


def check_form(name: str, found: object, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Finding | None:
    """Returns what is wrong with an output's type, shape, dtype or device."""
    if not isinstance(found, Tensor):
        return Finding("type", f"{name} is {type(found).__name__}, expected a tensor", tensor=name)
    if type(found) is not Tensor and _changes_operators(type(found)):
        return Finding("type", f"{name} is the tensor subclass {type(found).__name__}, expected a plain tensor", name)
    if found.layout != torch.strided or found.is_nested:
        return Finding("type", f"{name} is not a dense tensor", tensor=name)
    wanted: dict[Kind, object] = {"shape": shape, "dtype": dtype, "device": device}
    for kind, expected in wanted.items():
        if getattr(found, kind) != expected:
            return Finding(kind, f"{name} has {kind} {getattr(found, kind)}, expected {expected}", tensor=name)
    return None


def compare(name: str, found: Tensor, expected: Expected, aggregates: Aggregates | None = None) -> Comparison:
    """Tests each element against its budget, and then all errors together if `aggregates` is given."""
    found = found.detach().to(expected.value.device)
    error = found.double() - expected.value
    on_device = aggregates.sums(error) if aggregates else ()
    ratio, *sums = read_scalars((error / expected.budget).abs_().max(), *on_device)
    if not ratio <= 1:
        # Infinity is the right answer where the true value is within its budget of overflowing.
        largest, found = torch.finfo(found.dtype).max, found.double()
        error = found.clamp(-largest, largest) - expected.value.clamp(-largest, largest)
        ratios = (error.abs() / expected.budget).nan_to_num(nan=math.inf, posinf=math.inf)
        ratios = ratios.masked_fill(expected.budget == math.inf, 0)
        ratio = float(ratios.max())
        if ratio > 1:
            return _describe_mismatch(name, found, expected.value.expand_as(found), ratios)
        sums = read_scalars(*aggregates.sums(error)) if aggregates else []
    if aggregates is None:
        return Comparison(ratio)
    together = aggregates.compare(name, *sums)
    return together if together.finding else Comparison(max(ratio, together.ratio))


def _describe_mismatch(name: str, found: Tensor, expected: Tensor, ratios: Tensor) -> Comparison:
    index, wrong = index_of_largest(ratios), (ratios > 1).cpu().numpy()
    worst, wanted = float(found[index]), float(expected[index])
    finite, plane, count = math.isfinite(worst), index[:-2], int(np.count_nonzero(wrong))
    ratio = float(ratios[index]) if finite else math.inf
    digits = 17 if abs(worst - wanted) < 1e-4 * abs(wanted) else 6
    message = f"{name}{list(index)} is {format_number(worst, digits)}; expected {wanted:.{digits}g}"
    if math.isfinite(ratio):
        times = f"{float(f'{ratio:.3g}'):,.10g}" if ratio < 1e9 else "over a billion"
        message += f". The error is {times} times what rounding can explain"
    along_dims = [np.flatnonzero(wrong.any(tuple({*range(wrong.ndim)} - {dim}))).tolist() for dim in range(wrong.ndim)]
    finding = Finding(
        "mismatch" if finite else "nonfinite",
        f"{message} ({count:,} of {ratios.numel():,} elements are wrong)",
        tensor=name,
        index=index,
        found=worst if finite else str(worst),
        expected=wanted,
        ratio=ratio if math.isfinite(ratio) else None,
        count=count,
        shape=tuple(ratios.shape),
        where=[_draw_dim(indices, size) for indices, size in zip(along_dims, wrong.shape, strict=True)],
        first=tuple(indices[0] for indices in along_dims),
        picture=_picture(wrong[plane], ~found[plane].isfinite().cpu().numpy()) if len(index) >= 2 else None,
    )
    return Comparison(ratio, finding)


def format_number(number: float, digits: int = 6) -> str:
    return "NaN" if math.isnan(number) else f"{number:.{digits}g}"


def in_context(finding: Finding, context: str, kind: Kind | None = None) -> Finding:
    """Returns a copy whose message says when it was found, and which may have another kind."""
    return msgspec.structs.replace(finding, kind=kind or finding.kind, message=f"{context}: {finding.message}")


def _draw_dim(indices: Sequence[int], size: int) -> str:
    """Draws one dim, with "#" for each part that holds one of the indices."""
    parts = min(size, _MAX_CELLS)
    hit = {index * parts // size for index in indices}
    return "".join("#" if part in hit else "." for part in range(parts))


def _picture(wrong: NDArray[np.bool_], nonfinite: NDArray[np.bool_]) -> Picture:
    """Draws one matrix. Laying all heads over each other would blur a fault that follows each head's own mask."""
    rows, columns = wrong.shape
    # Cell sizes are powers of two, so that the edge of a tile that is no smaller falls between two cells.
    height, width = (1 << ((size - 1) // _MAX_CELLS).bit_length() for size in wrong.shape)

    def by_cell(flags: NDArray[np.bool_], combine: np.ufunc) -> NDArray[np.bool_]:
        lines = combine.reduceat(flags, np.arange(0, rows, height), axis=0)
        return np.asarray(combine.reduceat(lines, np.arange(0, columns, width), axis=1))

    cells = [by_cell(wrong & nonfinite, np.logical_or), by_cell(wrong, np.logical_and), by_cell(wrong, np.logical_or)]
    marks = np.select(cells, ["!", "#", "+"], ".")
    bands = itertools.groupby(map("".join, marks.tolist()))
    return Picture((height, width), tuple((len(list(lines)), line) for line, lines in bands))


@dataclass(frozen=True, eq=False)
class Verdict:
    """The result of comparing all outputs of one call with the reference."""

    findings: list[Finding]
    ratio: float  # This is the largest ratio of error to budget.
    expectation: Expectation  # Where several answers are right, this is the one nearest to the outputs.
    padding_rows: str | None  # The kernel gave "mean", "softmax" or "zeros" for fully masked rows, if any.


def _error_in_out(verdict: Verdict) -> float:
    """Returns the error of `out` over its budget, or 1 if it is right."""
    return max((each.ratio or math.inf for each in verdict.findings if each.tensor == "out"), default=1)


class Oracle:
    """Holds a problem's reference and budget, for all of its layouts, backends and guards."""

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        keep: Tensor | None = None,
        given: Mapping[str, Tensor] | None = None,
        dropout: float | None = None,
    ) -> None:
        """`keep` marks the weights that a kernel's dropout kept. Without it, the reference has no dropout.

        `given` and `dropout` replace the problem's own values and rate.
        """
        self.device = reference_device(device)
        self.operands = Operands(problem, self.device, given)
        self.operands.dropout = dropout or problem.dropout
        keep = None if keep is None else keep.to(self.device)
        self.expectation = functools.cache(functools.partial(expect, self.operands, keep=keep))  # Per Interpretation.
        self._aggregates: dict[tuple[Interpretation, str, torch.dtype], Aggregates] = {}
        self.memo = Memo()

    def check_reference(self) -> None:
        """Raises HarnessFault unless the reference agrees with torch's MATH backend, where that can run the problem."""
        problem = self.operands.problem
        if math.prod(problem.score_shape) > _MAX_SCORES_FOR_MATH or problem.features:
            return
        if not problem.head_dim:  # Some releases of torch answer such a call with zeros.
            return
        outputs = math_outputs(problem, self.device)
        ours = self.expectation(Interpretation(Conventions())).tensors
        tolerance = 64 * FORMATS["fp64"].unit  # This is about the float64 budget of a short row.
        pairs = [(found, ours[name].value) for name, found in outputs.items()]
        if torch.stack([(found - value).abs().max() <= tolerance * value.abs().max() for found, value in pairs]).all():
            return  # This spares most problems a second budget.
        in_float64 = Oracle(replace(problem, dtype="fp64"), self.device, given=values(problem))
        findings = in_float64.judge(outputs, Conventions(), aggregates=False).findings
        if findings:
            raise HarnessFault(f"the reference and torch's MATH backend in float64 disagree: {findings[0].message}")

    def judge(self, outputs: Mapping[str, Tensor], conventions: Conventions, *, aggregates: bool = True) -> Verdict:
        """Compares `out` and whichever other outputs are given. All must treat fully masked rows the same way."""
        aggregates = aggregates and self._errors_are_independent(conventions)
        attempts = {}
        for padding_rows in ("mean", "softmax", "zeros"):
            interpretation = Interpretation(conventions, padding_rows)
            verdict = attempts[interpretation] = self._compare(outputs, interpretation, aggregates)
            if not verdict.findings or not verdict.padding_rows:
                return verdict
        interpretation, verdict = min(attempts.items(), key=lambda attempt: _error_in_out(attempt[1]))
        if _error_in_out(verdict) > 1:
            return replace(verdict, padding_rows=None)
        # Only gradients are wrong. A backward that omits the softmax's denominator in fully masked rows gets its own
        # kind of finding, so that the known issue for that fault hides no other fault.
        if_lost = self._compare(outputs, replace(interpretation, lost_normalizer=True), aggregates=False)
        unexplained = {each.tensor for each in if_lost.findings}
        context = "the backward weights each key of a padding row 1, not 1/keys"
        for at, finding in enumerate(verdict.findings):
            if finding.tensor not in unexplained:
                verdict.findings[at] = in_context(finding, context, "lost_normalizer")
        return verdict

    def judge_once(self, outputs: Mapping[str, Tensor], conventions: Conventions) -> Verdict:
        """Like `judge`, but outputs that were judged before, bit for bit, get the very same Verdict object."""
        return self.memo.get((conventions, *outputs), outputs.values(), lambda: self.judge(outputs, conventions))

    def _errors_are_independent(self, conventions: Conventions) -> bool:
        problem = self.operands.problem
        if conventions.precision or problem.is_rotated:  # Such a kernel rounds K or V once for all rows.
            return False
        if conventions.unfused and Precision.of(problem, conventions).unit > FORMATS["fp32"].unit:
            return False
        return has_independent_errors(problem)

    def _compare(self, outputs: Mapping[str, Tensor], interpretation: Interpretation, aggregates: bool) -> Verdict:
        expectation = self.expectation(interpretation)
        expected, comparisons = expectation.tensors, []
        by_element = (*self.operands.problem.side_outputs, "dsinks")  # These have no rows of independent errors.
        for name, found in outputs.items():
            if name == "lse":  # Kernels mark a row with no keys with either infinity, or a fill whose exp() is 0.
                found = found.to(self.device)
                is_marked = (found <= _LSE_OF_NO_KEYS) | (found == math.inf)
                found = found.masked_fill((expected[name].value == -math.inf) & is_marked, -math.inf)
            key = (interpretation, name, found.dtype)
            with_aggregates = aggregates and name not in by_element
            if with_aggregates and key not in self._aggregates:
                unit = Precision.of(self.operands.problem, interpretation.conventions).unit
                self._aggregates[key] = Aggregates(expected[name], found.dtype, unit)
            comparisons.append(compare(name, found, expected[name], self._aggregates[key] if with_aggregates else None))
        findings = [each.finding for each in comparisons if each.finding]
        padding_rows = interpretation.padding_rows if expectation.has_padding_rows else None
        return Verdict(findings, max(each.ratio for each in comparisons), expectation, padding_rows)
