"""Finds everything that differs between a baseline and a run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sdpa_harness.results.baseline import Baseline, BaselineHeader, Entry
from sdpa_harness.results.change import Change
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts
from sdpa_harness.results.records import FAILURES, Environment, Result, Run, RunHeader

_MATH_TOLERANCE = 1e-9  # This is far above the rounding of float64, and far below any change of meaning.


@dataclass(frozen=True)
class Comparison:
    checks: dict[Change, list[Result]]  # A check may have two changes. Missing checks come from the baseline.
    guards: list[tuple[GuardVerdict, GuardVerdict]]
    environment: dict[str, tuple[str, str]]
    moved: dict[str, list[str]]  # This maps "inputs" or "math" to the reference problems on which it changed.

    def counts(self) -> dict[Change, int]:
        counts = {change: len(results) for change, results in self.checks.items()}
        counts |= {Change.GUARD_VERDICT: len(self.guards), Change.REFERENCE: sum(map(len, self.moved.values()))}
        return {change: counts[change] for change in Change if counts.get(change)}


def compare(baseline: Baseline, run: Run) -> Comparison:
    checks: dict[Change, list[Result]] = defaultdict(list)
    unmatched = dict(baseline.entries)
    then: list[Result] = []  # These two lists hold the checks that both sides have.
    now: list[Result] = []
    for result in run.results:
        old = unmatched.pop(result.key, None)
        if old is not None:
            then.append(result if old.status == result.status else old.result(result.case))
            now.append(result)
        if result.status != "pass" or old != Entry.of(result):
            for change in _changes(baseline, result):
                checks[change].append(result)
    checks[Change.MISSING] = [entry.result(key.case) for key, entry in unmatched.items()]
    return Comparison(
        {change: checks[change] for change in Change if checks[change]},
        _guard_changes(then, now, run.header),
        _environment_changes(baseline.header, run.header),
        _moved_references(baseline.header, run.header),
    )


def _changes(baseline: Baseline, result: Result) -> Iterator[Change]:
    change = baseline.change(result)
    if change is Change.ADDED and result.status in FAILURES and not result.known:
        change = Change.NEW_FAILURE
    elif change is Change.NEW_FAILURE and result.known and not baseline.regressed(result):
        change = Change.GAINED_SUPPORT
    elif change is None and result.status in FAILURES:
        change = Change.STILL_FAILING
    return filter(None, (change, *baseline.side_changes(result)))


def _guard_changes(then: list[Result], now: list[Result], header: RunHeader) -> list[tuple[GuardVerdict, GuardVerdict]]:
    """Returns the old and new guard verdicts that differ. Only a backend with a changed status can have any."""
    moved = {new.backend for old, new in zip(then, now, strict=True) if old is not new}
    before, after = (
        guard_verdicts(Run(header, [result for result in results if result.backend in moved]))
        for results in (then, now)
    )
    return [(old, new) for old, new in zip(before, after, strict=True) if old.word != new.word]


def _facts(environment: Environment) -> dict[str, str]:
    return {"platform": environment.platform, "torch": environment.torch, **environment.details}


def _environment_changes(old: BaselineHeader, new: RunHeader) -> dict[str, tuple[str, str]]:
    then, now = ({"harness": header.harness, **_facts(header.environment)} for header in (old, new))
    values = {name: (then.get(name, "-"), now.get(name, "-")) for name in now | then}
    return {name: pair for name, pair in values.items() if pair[0] != pair[1]}


def _moved_references(old: BaselineHeader, new: RunHeader) -> dict[str, list[str]]:
    moved = defaultdict(list)
    for case, now in new.reference.items():
        then = old.reference.get(case, now)
        if then.inputs != now.inputs:
            moved["inputs"].append(case)
        elif not math.isclose(then.math, now.math, abs_tol=_MATH_TOLERANCE):
            moved["math"].append(case)
    return dict(moved)
