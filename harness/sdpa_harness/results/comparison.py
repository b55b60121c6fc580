"""Everything that differs between a baseline and a run."""

import math
from collections import defaultdict
from dataclasses import dataclass

from sdpa_harness.results.baseline import Baseline
from sdpa_harness.results.change import Change
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts
from sdpa_harness.results.records import FAILURES, Environment, Result, Run

_MATH_TOLERANCE = 1e-9  # far above the rounding of float64, and far below any change of meaning


@dataclass(frozen=True)
class Comparison:
    checks: dict[Change, list[Result]]  # a check may have two changes. Missing ones are the baseline's
    guards: list[tuple[GuardVerdict, GuardVerdict]]
    environment: dict[str, tuple[str, str]]
    moved: dict[str, list[str]]  # "inputs" or "math": the reference problems on which it did

    def counts(self) -> dict[Change, int]:
        counts = {change: len(results) for change, results in self.checks.items()}
        counts |= {Change.GUARD_VERDICT: len(self.guards), Change.REFERENCE: sum(map(len, self.moved.values()))}
        return {change: counts[change] for change in Change if counts.get(change)}


def compare(baseline: Baseline, run: Run) -> Comparison:
    checks: dict[Change, list[Result]] = defaultdict(list)
    for result in run.results:
        if result.status == "pass" and baseline.holds(result):
            continue  # as nearly all of a million do
        change = baseline.change(result)
        if change is Change.ADDED and result.status in FAILURES and not result.known:
            change = Change.NEW_FAILURE
        elif change is Change.NEW_FAILURE and result.known and not baseline.regressed(result):
            change = Change.GAINED_SUPPORT
        elif change is None and result.status in FAILURES:
            change = Change.STILL_FAILING
        for each in filter(None, (change, *baseline.side_changes(result))):
            checks[each].append(result)
    old, present = baseline.as_run(), {result.key for result in run.results}
    checks[Change.MISSING] = [result for result in old.results if result.key not in present]
    return Comparison(
        {change: checks[change] for change in Change if checks[change]},
        _guard_changes(
            Run(old.header, [result for result in old.results if result.key in present]),
            Run(run.header, [result for result in run.results if result.key in baseline.entries]),
        ),
        _environment_changes(old, run),
        _moved_references(old, run),
    )


def _guard_changes(old: Run, new: Run) -> list[tuple[GuardVerdict, GuardVerdict]]:
    before = {(each.guard, each.backend): each for each in guard_verdicts(old)}
    pairs = ((before.get((each.guard, each.backend)), each) for each in guard_verdicts(new))
    return [(then, now) for then, now in pairs if then and then.word != now.word]


def _facts(environment: Environment) -> dict[str, str]:
    return {"platform": environment.platform, "torch": environment.torch, **environment.details}


def _environment_changes(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    then, now = ({"harness": run.header.harness, **_facts(run.header.environment)} for run in (old, new))
    values = {name: (then.get(name, "-"), now.get(name, "-")) for name in now | then}
    return {name: pair for name, pair in values.items() if pair[0] != pair[1]}


def _moved_references(old: Run, new: Run) -> dict[str, list[str]]:
    moved = defaultdict(list)
    for case, now in new.header.reference.items():
        then = old.header.reference.get(case, now)
        if then.inputs != now.inputs:
            moved["inputs"].append(case)
        elif not math.isclose(then.math, now.math, abs_tol=_MATH_TOLERANCE):
            moved["math"].append(case)
    return dict(moved)
