"""The verdict on a kernel's outputs for one problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
import torch

from sdpa_cases.problem import Problem
from sdpa_harness.errors import HarnessFault
from sdpa_harness.oracle import torch_math
from sdpa_harness.oracle.budget import Expectation, expect
from sdpa_harness.oracle.compare import Comparison, compare
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Operands, Reading
from sdpa_harness.results.records import Finding


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    ratio: float  # the largest error over budget
    padding_rows: str | None  # what the kernel gave for them, if there are any


class Oracle:
    """Holds a problem's reference and budget, for all of its layouts, backends and guards."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        # Other accelerators may lack float64.
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._operands = Operands(problem, self._device)
        self._expectations: dict[Reading, Expectation] = {}

    def expectation(self, reading: Reading) -> Expectation:
        if reading not in self._expectations:
            self._expectations[reading] = expect(self._operands, reading)
        return self._expectations[reading]

    def confirm(self) -> None:
        """Hold the reference against torch's MATH backend, wherever that can take the problem."""
        problem = self._operands.problem
        if math.prod(problem.score_shape) > torch_math.MAX_SCORES:
            return
        if findings := self.judge(torch_math.math_outputs(problem, self._device), Conventions()).findings:
            raise HarnessFault(f"the reference and torch's MATH backend in float64 disagree: {findings[0].message}")

    def judge(self, outputs: Mapping[str, torch.Tensor], conventions: Conventions) -> Verdict:
        """Judge `out` and whichever gradients are given. They must all follow one reading."""
        if not self.expectation(Reading(conventions)).has_padding_rows:
            return _verdict(self._compare(outputs, Reading(conventions)), None)
        attempts = []
        for padding_rows in ("mean", "softmax", "zeros"):
            reading = Reading(conventions, padding_rows)
            comparisons = self._compare(outputs, reading)
            if not any(comparison.finding for comparison in comparisons.values()):
                return _verdict(comparisons, padding_rows)
            attempts.append((max(comparisons["out"].ratio, 1), reading, comparisons))
        _, reading, comparisons = min(attempts, key=lambda attempt: attempt[0])
        if comparisons["out"].finding:
            return _verdict(comparisons, None)
        return _verdict(self._name_lost_normalizer(outputs, reading, comparisons), reading.padding_rows)

    def _compare(self, outputs: Mapping[str, torch.Tensor], reading: Reading) -> dict[str, Comparison]:
        expected = self.expectation(reading).tensors
        return {name: compare(name, found, expected[name]) for name, found in outputs.items()}

    def _name_lost_normalizer(
        self, outputs: Mapping[str, torch.Tensor], reading: Reading, comparisons: dict[str, Comparison]
    ) -> dict[str, Comparison]:
        """Give this fault its own kind, so that accepting it as a known issue hides no other."""
        if_lost = self._compare(outputs, replace(reading, lost_normalizer=True))
        named = dict(comparisons)
        for name, comparison in comparisons.items():
            if comparison.finding and not if_lost[name].finding:
                message = f"{comparison.finding.message}; the backward weights each key of a padding row 1, not 1/keys"
                finding = msgspec.structs.replace(comparison.finding, kind="lost_normalizer", message=message)
                named[name] = replace(comparison, finding=finding)
        return named


def _verdict(comparisons: dict[str, Comparison], padding_rows: str | None) -> Verdict:
    findings = [comparison.finding for comparison in comparisons.values() if comparison.finding]
    return Verdict(findings, max(comparison.ratio for comparison in comparisons.values()), padding_rows)
