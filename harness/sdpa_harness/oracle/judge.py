"""The verdict on a kernel's outputs for one problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from sdpa_cases.problem import Problem
from sdpa_cases.traits import has_independent_errors
from sdpa_cases.values import values
from sdpa_harness.devices import reference_device
from sdpa_harness.errors import HarnessFault
from sdpa_harness.oracle import torch_math
from sdpa_harness.oracle.aggregates import Aggregates
from sdpa_harness.oracle.bits import Memo
from sdpa_harness.oracle.budget import Expectation, expect
from sdpa_harness.oracle.compare import Comparison, compare, renamed
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.precision import FORMATS
from sdpa_harness.oracle.reference import Operands, Reading
from sdpa_harness.results.records import Finding


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    ratio: float  # the largest error over budget
    expectation: Expectation  # under the reading that fits best
    padding_rows: str | None  # what the kernel gave for them, if there are any


def _agree_to_rounding(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Within 64 roundings of the largest element, which is about what the float64 budget of a short row allows."""
    return bool((one - other).abs().max() <= 64 * FORMATS["fp64"].unit * other.abs().max())


class Oracle:
    """Holds a problem's reference and budget, for all of its layouts, backends and guards."""

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        keep: torch.Tensor | None = None,
        given: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Without `keep`, which is the set of weights that a kernel's dropout kept, dropout is left out.

        `given` stands in for the problem's own values.
        """
        self.device = reference_device(device)
        self.operands = Operands(problem, self.device, given)
        self._keep = None if keep is None else keep.to(self.device)
        self._expectations: dict[Reading, Expectation] = {}
        self._aggregates: dict[tuple[Reading, str, torch.dtype], Aggregates] = {}
        self.memo = Memo()

    def expectation(self, reading: Reading) -> Expectation:
        if reading not in self._expectations:
            self._expectations[reading] = expect(self.operands, reading, self._keep)
        return self._expectations[reading]

    def confirm(self) -> None:
        """Hold the reference against torch's MATH backend, within float64's budget, wherever it takes the problem."""
        problem = self.operands.problem
        if math.prod(problem.score_shape) > torch_math.MAX_SCORES or problem.features:
            return
        outputs = torch_math.math_outputs(problem, self.device)
        ours = self.expectation(Reading(Conventions())).tensors
        if all(_agree_to_rounding(found, ours[name].value) for name, found in outputs.items()):
            return  # This spares most problems a second budget.
        in_float64 = Oracle(replace(problem, dtype="fp64"), self.device, given=values(problem))
        if findings := in_float64.judge(outputs, Conventions(), aggregates=False).findings:
            raise HarnessFault(f"the reference and torch's MATH backend in float64 disagree: {findings[0].message}")

    def judge(
        self, outputs: Mapping[str, torch.Tensor], conventions: Conventions, *, aggregates: bool = True
    ) -> Verdict:
        """Judge `out` and whichever gradients are given. They must all follow one reading."""
        # An approximate kernel rounds K and V once for all rows, so its errors are not independent.
        aggregates &= conventions.precision is None and has_independent_errors(self.operands.problem)
        first, problem = Reading(conventions), self.operands.problem
        aggregates &= not (conventions.unfused and first.precision(problem).unit > FORMATS["fp32"].unit)
        aggregates &= problem.rotary == "none"
        if not self.expectation(first).has_padding_rows:
            return self._verdict(self._compare(outputs, first, aggregates), first, None)
        attempts = []
        for padding_rows in ("mean", "softmax", "zeros"):
            reading = Reading(conventions, padding_rows)
            comparisons = self._compare(outputs, reading, aggregates)
            if not any(comparison.finding for comparison in comparisons.values()):
                return self._verdict(comparisons, reading, padding_rows)
            attempts.append((max(comparisons["out"].ratio, 1), reading, comparisons))
        _, reading, comparisons = min(attempts, key=lambda attempt: attempt[0])
        if comparisons["out"].finding:
            return self._verdict(comparisons, reading, None)
        return self._verdict(self._name_lost_normalizer(outputs, reading, comparisons), reading, reading.padding_rows)

    def judge_once(self, outputs: Mapping[str, torch.Tensor], conventions: Conventions) -> Verdict:
        """Outputs that were judged before, bit for bit, get the same verdict."""
        return self.memo.answer((conventions, *outputs), outputs.values(), lambda: self.judge(outputs, conventions))

    def _compare(
        self, outputs: Mapping[str, torch.Tensor], reading: Reading, aggregates: bool
    ) -> dict[str, Comparison]:
        expected, side = self.expectation(reading).tensors, self.operands.problem.side_outputs
        return {
            name: compare(
                name,
                found,
                expected[name],
                self._aggregate(reading, name, found.dtype) if aggregates and name not in side else None,
            )
            for name, found in outputs.items()
        }

    def _aggregate(self, reading: Reading, name: str, dtype: torch.dtype) -> Aggregates:
        if (reading, name, dtype) not in self._aggregates:
            expected, unit = self.expectation(reading).tensors[name], reading.precision(self.operands.problem).unit
            self._aggregates[reading, name, dtype] = Aggregates(expected, expected.value.to(dtype).double(), unit)
        return self._aggregates[reading, name, dtype]

    def _name_lost_normalizer(
        self, outputs: Mapping[str, torch.Tensor], reading: Reading, comparisons: dict[str, Comparison]
    ) -> dict[str, Comparison]:
        """Give this fault its own kind, so that accepting it as a known issue hides no other."""
        if_lost = self._compare(outputs, replace(reading, lost_normalizer=True), aggregates=False)
        named = dict(comparisons)
        for name, comparison in comparisons.items():
            if comparison.finding and not if_lost[name].finding:
                context = "the backward weights each key of a padding row 1, not 1/keys"
                named[name] = replace(comparison, finding=renamed(comparison.finding, "lost_normalizer", context))
        return named

    def _verdict(self, comparisons: dict[str, Comparison], reading: Reading, padding_rows: str | None) -> Verdict:
        findings = [comparison.finding for comparison in comparisons.values() if comparison.finding]
        ratio = max(comparison.ratio for comparison in comparisons.values())
        return Verdict(findings, ratio, self.expectation(reading), padding_rows)
