"""The verdict on a kernel's outputs for one problem.

One output held against its expected values.

Tests of all of a tensor's errors together, for what the largest one cannot show.

Sums up where in a tensor the wrong elements lie, in few enough characters to store with every finding.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdpa_cases.operands.values import values
from sdpa_cases.problem import Problem
from sdpa_cases.traits import has_independent_errors
from sdpa_harness.devices import read_at_once, reference_device
from sdpa_harness.errors import HarnessFault
from sdpa_harness.oracle.bits import Memo, index_of_largest
from sdpa_harness.oracle.budget import Expectation, Expected, expect, with_one_spelling_of_nothing
from sdpa_harness.oracle.conventions import FORMATS, Conventions
from sdpa_harness.oracle.reference import MAX_SCORES, Interpretation, Operands, math_outputs
from sdpa_harness.results.records import Finding, Kind, Picture


_RMS_OF_A_ROUNDING = 0.42  # This is a share of the largest error, which is what the noise counts.
_SIGMAS = 6  # Chance alone then fails about one comparison in a billion.
_NOISE_FLOOR = 1.5 * _RMS_OF_A_ROUNDING  # It is half again the rms of a kernel that makes every rounding in the budget.
_BIAS_OF_EXP = 1 / 4  # Fast approximations of exp err to one side, by up to this share of the unit roundoff.


class Aggregates:
    """Both figures are errors over their limit, so that above 1 is a failure."""

    def __init__(self, expected: Expected, rounded: Tensor, unit: float, *, weighted: bool = True) -> None:
        """`rounded` is the expected value in the output's dtype. Unless `weighted`, all elements count alike."""
        self._scale = expected.noise + expected.slack
        if not weighted:
            self._scale = self._scale.square().mean().sqrt().expand_as(expected.value)
        judged = (self._scale < math.inf) & (rounded.abs() < math.inf) & (expected.value != 0)
        self._unjudged: Tensor | None = ~judged
        self._weights = self._only_judged(expected.value / self._scale.square())
        in_each_row, size = judged.sum(-1), self._weights.abs()
        allowed = self._only_judged(size * (expected.allowed_bias + expected.slack)).sum()
        chance = _SIGMAS * _RMS_OF_A_ROUNDING * self._only_judged(size * expected.noise).sum(-1).square().sum().sqrt()
        rows, self._count, self._energy, bias_limit, ideal = read_at_once(
            in_each_row.count_nonzero(),
            in_each_row.sum(),
            (self._weights * expected.value).sum(),
            allowed + chance,
            self._regression(rounded - expected.value),
        )
        self._unjudged = None if self._count == judged.numel() else self._unjudged
        # The errors within one row share their causes, so rows count as the samples.
        self._noise_limit = _NOISE_FLOOR + _SIGMAS * _RMS_OF_A_ROUNDING / math.sqrt(2 * rows) if rows else math.inf
        self._bias_limit = bias_limit + abs(ideal) + _BIAS_OF_EXP * unit * self._energy

    def sums(self, error: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what `bias` and `noise` take, still on the device."""
        return self._regression(error), torch.linalg.vector_norm(self._only_judged(error / self._scale))

    def bias(self, regression: float) -> tuple[float, float]:
        """Returns the bias over its limit, and the relative amount by which the tensor is too large."""
        return (abs(regression) / self._bias_limit, regression / self._energy) if self._energy else (0.0, 0.0)

    def noise(self, norm: float) -> float:
        return norm / math.sqrt(max(1, self._count)) / self._noise_limit

    def limits(self) -> tuple[float, float]:
        """Returns the limits of the relative bias and of the rms error."""
        return self._bias_limit / self._energy if self._energy else math.inf, self._noise_limit * float(
            self._scale.max()
        )

    def _regression(self, error: Tensor) -> Tensor:
        return self._only_judged(self._weights * error).sum()

    def _only_judged(self, tensor: Tensor) -> Tensor:
        """Zeroes the elements that are not judged, in place."""
        return tensor if self._unjudged is None else tensor.masked_fill_(self._unjudged, 0)


def plain_limits(expected: Expected, dtype: torch.dtype, unit: float) -> tuple[float, float]:
    """Returns the limits of bias and rms for a script, which has no budget to weigh the elements by."""
    return Aggregates(expected, expected.value.to(dtype).double(), unit, weighted=False).limits()


@dataclass(frozen=True)
class Comparison:
    ratio: float  # the largest error over budget; infinite for NaN
    finding: Finding | None = None


def _changes_operators(kind: type) -> bool:
    """Whether a subclass's values may differ from those in its memory."""
    ours = (torch.Tensor, torch.nn.Parameter, *torch.Tensor.__mro__)
    switched_off = torch._C._disabled_torch_function_impl
    return any(
        vars(base).get(hook, switched_off) is not switched_off
        for base in kind.__mro__
        if base not in ours
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def as_plain_tensor(found: object) -> object:
    """A subclass that is no more than a label loses it, so that none of its methods is called."""
    if type(found) is torch.Tensor or not isinstance(found, torch.Tensor) or _changes_operators(type(found)):
        return found
    return torch.Tensor.as_subclass(found, torch.Tensor)


def check_form(name: str, found: object, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Finding | None:
    if not isinstance(found, torch.Tensor):
        return Finding("type", f"{name} is {type(found).__name__}, expected a tensor", tensor=name)
    if type(found) is not torch.Tensor and _changes_operators(type(found)):
        return Finding("type", f"{name} is the tensor subclass {type(found).__name__}, expected a plain tensor", name)
    if found.layout != torch.strided or found.is_nested:
        return Finding("type", f"{name} is not a dense tensor", tensor=name)
    wanted: dict[Kind, object] = {"shape": shape, "dtype": dtype, "device": device}
    for kind, expected in wanted.items():
        if getattr(found, kind) != expected:
            return Finding(kind, f"{name} has {kind} {getattr(found, kind)}, expected {expected}", tensor=name)
    return None


def compare(name: str, found: torch.Tensor, expected: Expected, aggregates: Aggregates | None = None) -> Comparison:
    found = found.detach().to(expected.value.device)
    error = found.double() - expected.value
    ratio, *sums = read_at_once((error / expected.budget).abs_().max(), *(aggregates.sums(error) if aggregates else ()))
    if not ratio <= 1:
        # Infinity is the right answer where the true value is within its budget of overflowing.
        largest, found = torch.finfo(found.dtype).max, found.double()
        error = found.clamp(-largest, largest) - expected.value.clamp(-largest, largest)
        ratios = (error.abs() / expected.budget).nan_to_num(nan=math.inf, posinf=math.inf)
        ratios = ratios.masked_fill(expected.budget == math.inf, 0)
        if (ratio := float(ratios.max())) > 1:
            return _worst_element(name, found, expected.value.expand_as(found), ratios)
        sums = read_at_once(*aggregates.sums(error)) if aggregates else []
    if aggregates is None:
        return Comparison(ratio)

    (bias, excess), noise = aggregates.bias(sums[0]), aggregates.noise(sums[1])
    if max(bias, noise) <= 1:
        return Comparison(max(ratio, bias, noise))
    if bias > noise:
        direction = "large" if excess > 0 else "small"
        message = f"{name} is {abs(excess):.3%} too {direction} on average: {bias:.3g} times the limit"
        return Comparison(bias, Finding("bias", message, tensor=name, ratio=bias))
    message = f"the rms error of {name} is {noise:.3g} times the limit, though no element is over its budget"
    return Comparison(noise, Finding("noise", message, tensor=name, ratio=noise))


def _worst_element(name: str, found: torch.Tensor, expected: torch.Tensor, ratios: torch.Tensor) -> Comparison:
    index, wrong = index_of_largest(ratios), (ratios > 1).cpu().numpy()
    worst, wanted, along_dims = float(found[index]), float(expected[index]), wrong_indices(wrong)
    finite, plane, count = math.isfinite(worst), index[:-2], int(np.count_nonzero(wrong))
    ratio = float(ratios[index]) if finite else math.inf
    digits = 17 if abs(worst - wanted) < 1e-4 * abs(wanted) else 6
    message = (
        f"{name}{list(index)} is {worst:.{digits}g}, expected {wanted:.{digits}g}: {ratio:.3g} times its budget"
        f" ({count:,} of {ratios.numel():,} elements are over)"
    )
    finding = Finding(
        "mismatch" if finite else "nonfinite",
        message,
        tensor=name,
        index=index,
        found=worst if finite else str(worst),
        expected=wanted,
        ratio=ratio if math.isfinite(ratio) else None,
        count=count,
        shape=tuple(ratios.shape),
        where=[strip(indices, size) for indices, size in zip(along_dims, wrong.shape, strict=True)],
        first=tuple(indices[0] for indices in along_dims),
        picture=picture(wrong[plane], ~found[plane].isfinite().cpu().numpy()) if len(index) >= 2 else None,
    )
    return Comparison(ratio, finding)


def renamed(finding: Finding, kind: Kind, context: str) -> Finding:
    return msgspec.structs.replace(finding, kind=kind, message=f"{context}: {finding.message}")


_MAX_PARTS = 32
_Flags = NDArray[np.bool_]


def wrong_indices(wrong: _Flags) -> list[list[int]]:
    """Returns, for each dim, the indices at which some element is wrong."""
    dims = range(wrong.ndim)
    return [np.flatnonzero(wrong.any(tuple(other for other in dims if other != dim))).tolist() for dim in dims]


def strip(indices: Sequence[int], size: int) -> str:
    parts = min(size, _MAX_PARTS)
    hit = {index * parts // size for index in indices}
    return "".join("#" if part in hit else "." for part in range(parts))


def picture(wrong: _Flags, nonfinite: _Flags) -> Picture:
    """Draws one matrix. Laying all heads over each other would blur a fault that follows each head's own mask."""
    rows, columns = wrong.shape
    height, width = _cell_size(rows), _cell_size(columns)

    def by_cell(flags: _Flags, combine: np.ufunc) -> _Flags:
        lines = combine.reduceat(flags, np.arange(0, rows, height), axis=0)
        return np.asarray(combine.reduceat(lines, np.arange(0, columns, width), axis=1))

    cells = [by_cell(wrong & nonfinite, np.logical_or), by_cell(wrong, np.logical_and), by_cell(wrong, np.logical_or)]
    marks = np.select(cells, ["!", "#", "+"], ".")
    bands = itertools.groupby(map("".join, marks.tolist()))
    return Picture((height, width), tuple((len(list(lines)), line) for line, lines in bands))


def _cell_size(size: int) -> int:
    """Returns a power of two, so that the edge of a tile that is no smaller falls between two cells."""
    return 1 << ((size - 1) // _MAX_PARTS).bit_length()


@dataclass(frozen=True, eq=False)
class Verdict:
    findings: list[Finding]
    ratio: float  # This is the largest error over budget.
    expectation: Expectation  # It is that of the interpretation that fits best.
    padding_rows: str | None  # The kernel gave this for the padding rows, if there are any.


def _agree_to_rounding(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Allows 64 roundings of the largest element, which is about the float64 budget of a short row."""
    return (one - other).abs().max() <= 64 * FORMATS["fp64"].unit * other.abs().max()


class Oracle:
    """Holds a problem's reference and budget, for all of its layouts, backends and guards."""

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        keep: torch.Tensor | None = None,
        given: Mapping[str, torch.Tensor] | None = None,
        dropout: float | None = None,
    ) -> None:
        """Without `keep`, which is the set of weights that a kernel's dropout kept, dropout is left out.

        `given` and `dropout` stand in for the problem's own values and rate.
        """
        self.device = reference_device(device)
        self.operands = Operands(problem, self.device, given)
        self.operands.dropout = dropout or problem.dropout
        self._keep = None if keep is None else keep.to(self.device)
        self._expectations: dict[Interpretation, Expectation] = {}
        self._aggregates: dict[tuple[Interpretation, str, torch.dtype], Aggregates] = {}
        self.memo = Memo()

    def expectation(self, interpretation: Interpretation) -> Expectation:
        if interpretation not in self._expectations:
            self._expectations[interpretation] = expect(self.operands, interpretation, self._keep)
        return self._expectations[interpretation]

    def confirm(self) -> None:
        """Hold the reference against torch's MATH backend, within float64's budget, wherever it takes the problem."""
        problem = self.operands.problem
        if math.prod(problem.score_shape) > MAX_SCORES or problem.features:
            return
        if not problem.head_dim:  # Some releases of torch answer such a call with zeros.
            return
        outputs = math_outputs(problem, self.device)
        ours = self.expectation(Interpretation(Conventions())).tensors
        if torch.stack([_agree_to_rounding(found, ours[name].value) for name, found in outputs.items()]).all():
            return  # This spares most problems a second budget.
        in_float64 = Oracle(replace(problem, dtype="fp64"), self.device, given=values(problem))
        if findings := in_float64.judge(outputs, Conventions(), aggregates=False).findings:
            raise HarnessFault(f"the reference and torch's MATH backend in float64 disagree: {findings[0].message}")

    def judge(
        self, outputs: Mapping[str, torch.Tensor], conventions: Conventions, *, aggregates: bool = True
    ) -> Verdict:
        """Judge `out` and whichever gradients are given. They must all follow one interpretation."""
        # An approximate kernel rounds K and V once for all rows, so its errors are not independent.
        aggregates &= conventions.precision is None and has_independent_errors(self.operands.problem)
        first, problem = Interpretation(conventions), self.operands.problem
        aggregates &= not (conventions.unfused and first.precision(problem).unit > FORMATS["fp32"].unit)
        aggregates &= problem.rotary == "none"
        if not self.expectation(first).has_padding_rows:
            return self._verdict(self._compare(outputs, first, aggregates), first, None)
        attempts = []
        for padding_rows in ("mean", "softmax", "zeros"):
            interpretation = Interpretation(conventions, padding_rows)
            comparisons = self._compare(outputs, interpretation, aggregates)
            if not any(comparison.finding for comparison in comparisons.values()):
                return self._verdict(comparisons, interpretation, padding_rows)
            attempts.append((max(comparisons["out"].ratio, 1), interpretation, comparisons))
        _, interpretation, comparisons = min(attempts, key=lambda attempt: attempt[0])
        if comparisons["out"].finding:
            return self._verdict(comparisons, interpretation, None)
        return self._verdict(
            self._name_lost_normalizer(outputs, interpretation, comparisons),
            interpretation,
            interpretation.padding_rows,
        )

    def judge_once(self, outputs: Mapping[str, torch.Tensor], conventions: Conventions) -> Verdict:
        """Outputs that were judged before, bit for bit, get the same verdict."""
        return self.memo.answer((conventions, *outputs), outputs.values(), lambda: self.judge(outputs, conventions))

    def _compare(
        self, outputs: Mapping[str, torch.Tensor], interpretation: Interpretation, aggregates: bool
    ) -> dict[str, Comparison]:
        expected, side = self.expectation(interpretation).tensors, self.operands.problem.side_outputs
        if "lse" in outputs:
            outputs = {**outputs, "lse": with_one_spelling_of_nothing(outputs["lse"], expected["lse"])}
        by_element = (*side, "dsinks")  # These have no rows of independent errors.
        return {
            name: compare(
                name,
                found,
                expected[name],
                self._aggregate(interpretation, name, found.dtype) if aggregates and name not in by_element else None,
            )
            for name, found in outputs.items()
        }

    def _aggregate(self, interpretation: Interpretation, name: str, dtype: torch.dtype) -> Aggregates:
        if (interpretation, name, dtype) not in self._aggregates:
            expected, unit = (
                self.expectation(interpretation).tensors[name],
                interpretation.precision(self.operands.problem).unit,
            )
            self._aggregates[interpretation, name, dtype] = Aggregates(
                expected, expected.value.to(dtype).double(), unit
            )
        return self._aggregates[interpretation, name, dtype]

    def _name_lost_normalizer(
        self, outputs: Mapping[str, torch.Tensor], interpretation: Interpretation, comparisons: dict[str, Comparison]
    ) -> dict[str, Comparison]:
        """Give this fault its own kind, so that accepting it as a known issue hides no other."""
        if_lost = self._compare(outputs, replace(interpretation, lost_normalizer=True), aggregates=False)
        named = dict(comparisons)
        for name, comparison in comparisons.items():
            if comparison.finding and not if_lost[name].finding:
                context = "the backward weights each key of a padding row 1, not 1/keys"
                named[name] = replace(comparison, finding=renamed(comparison.finding, "lost_normalizer", context))
        return named

    def _verdict(
        self, comparisons: dict[str, Comparison], interpretation: Interpretation, padding_rows: str | None
    ) -> Verdict:
        findings = [comparison.finding for comparison in comparisons.values() if comparison.finding]
        ratio = max(comparison.ratio for comparison in comparisons.values())
        return Verdict(findings, ratio, self.expectation(interpretation), padding_rows)
