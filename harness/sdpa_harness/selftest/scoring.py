"""Runs the correct variants and the planted faults through the harness, and counts catches and false alarms.

Builds the self-test's report.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from sdpa_cases import Case, sampling, suite
from sdpa_cases.packed import PackedProblem
from sdpa_cases.suites.decode import far_blocks, with_features
from sdpa_cases.suites.sweeps import pr_sweeps
from sdpa_harness.backends.declarations import supports
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.report.causes import MAX_ITEMS, failure_lines
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.results.judge import Outcome
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import EXECUTED, FAILURES, Result
from sdpa_harness.runner.pool import run_checks
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker
from sdpa_harness.selftest import tolerances
from sdpa_harness.selftest.paged import Flattening, Paged
from sdpa_harness.selftest.planted import (
    DENSE_FAULTS,
    FAULTS,
    FEATURE_FAULTS,
    KEY_BLOCK,
    PACKED_FAULTS,
    declared,
    planted,
)
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.selftest.variants import FEATURE_VARIANTS, OFF_PR, VARIANTS

OURS = "sdpa-harness"
_QUICK_STRIDE = 11


def returns_zeros(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: object) -> torch.Tensor:
    nothing = sum(0 * tensor[..., :0].sum() for tensor in (query, key, value))  # This gives it gradients, all zero.
    return query.new_zeros(*query.shape[:3], value.shape[3]) + nothing


def _target(name: str, kernel: Callable[..., Any]) -> Target:
    return Target(f"selftest:{name}", cloudpickle.dumps(kernel))


def peer_subset() -> list[Case]:
    """Returns the cases of smoke that a tolerance on one call's outputs can judge."""
    return [case for case in suite("smoke") if not (case.problem.dropout or case.after)]


@dataclass
class Tally:
    correct_checks: Counter[str] = field(default_factory=Counter)
    budget_used: dict[str, float] = field(default_factory=dict)
    false_alarms: list[Result] = field(default_factory=list)
    catches: dict[str, Result] = field(default_factory=dict)  # This holds each fault's first catch.
    zeros: Counter[str] = field(default_factory=Counter)  # The keys are checks, passed and invariant_only.
    subset_checks: int = 0
    subset_catches: dict[str, set[str]] = field(default_factory=dict)  # This maps a rule to the faults that it caught.
    subset_false_alarms: Counter[str] = field(default_factory=Counter)


class Trial:
    def __init__(self, session: Session) -> None:
        self.tally = Tally(subset_catches={rule: set() for rule in (OURS, *tolerances.RULES)})
        self._session, self._known_issues = session, session.plan.known_issues
        self._lock = threading.Lock()  # Each worker has a thread.
        self._correct = [_target(name, declared(kernel)) for name, kernel in VARIANTS.items()]
        self._faults = {_target(name, planted(name)): name for name in FAULTS}
        self._zeros = _target("zeros", supports(unusual_calls=False)(returns_zeros))
        self._unfounded: dict[Case, set[str]] = {}
        self._subset: set[Case] = set()

    def plan_random(self, cases: Sequence[Case]) -> list[Check]:
        targets = [*self._correct, Target("math"), Target("cpu"), self._zeros]
        featured = [_target(name, declared(kernel)) for name, kernel in FEATURE_VARIANTS.items()]
        checks = [Check(case, target) for case in cases for target in targets]
        return checks + [
            Check(case, target) for case in filter(None, map(sampling.with_features, cases)) for target in featured
        ]

    def plan_suite(self, cases: Sequence[Case], *, quick: bool) -> list[Check]:
        """Returns the checks with smoke first and then the most unusual sweeps, so that each fault is caught early."""
        problems = list(dict.fromkeys(case.problem for case in cases))
        counts = Counter(axis for problem in problems for axis in vars(problem).items())
        problems.sort(key=lambda problem: -sum(1 / counts[axis] for axis in vars(problem).items()))
        rank = {problem: position for position, problem in enumerate(problems)}
        smoke, swept = set(suite("smoke")), set(pr_sweeps())
        self._subset = set() if quick else set(peer_subset())
        fused = [target for name, target in zip(VARIANTS, self._correct, strict=True) if name not in OFF_PR]
        beyond_smoke = [] if quick else [*fused, self._zeros]
        checks, dense = [], [target for target, name in self._faults.items() if name in DENSE_FAULTS]
        for case in sorted(cases, key=lambda case: (case not in smoke, case not in swept, rank[case.problem])):
            targets = [*self._correct, self._zeros] if case in smoke else beyond_smoke
            checks += [Check(case, target) for target in (*targets, *dense)]
        return checks + self._plan_features(quick=quick) + self._plan_decode(quick=quick)

    def _plan_features(self, *, quick: bool) -> list[Check]:
        correct = [_target(name, declared(kernel)) for name, kernel in FEATURE_VARIANTS.items()]
        cases = [case for case in suite("features") if not isinstance(case.problem, PackedProblem)]
        return self._plan(cases, FEATURE_FAULTS, correct, quick=quick)

    def _plan_decode(self, *, quick: bool) -> list[Check]:
        correct = [_target(kernel.__name__.lower(), declared(kernel())) for kernel in (Paged, Flattening)]
        # The rarer kinds come first, or the faults that only they show would run on all other cases.
        packed = [case for case in suite("decode") if isinstance(case.problem, PackedProblem)]
        rare = [next(far_blocks()), *with_features(), *(case for case in packed if case.problem.is_replay)]
        return self._plan(list(dict.fromkeys(rare + packed)), PACKED_FAULTS, correct, quick=quick)

    def _plan(self, cases: list[Case], faults: list[str], correct: list[Target], *, quick: bool) -> list[Check]:
        faulty = [target for target, name in self._faults.items() if name in faults]
        return [
            Check(case, target)
            for at, case in enumerate(cases)
            for target in (*faulty, *(() if quick and at % _QUICK_STRIDE else correct))
        ]

    def run(self, checks: Sequence[Check], advance: Callable[[], None]) -> None:
        def run_each(worker: Worker, group: list[Check]) -> Iterator[Result]:
            for check in group:
                advance()
                if check.backend in self._faults:
                    self._run_fault(worker, check)
                else:
                    yield self._run_other(worker, check)

        with closing(run_checks(checks, self._session.workers(), run_each)) as results:
            for result in results:
                self._count(result)

    def _run_fault(self, worker: Worker, check: Check) -> None:
        name, tally = self._faults[check.backend], self.tally
        in_subset = check.case in self._subset
        if name not in (tally.subset_catches[OURS] if in_subset else tally.catches):
            result = worker.run(check)
            if result.status in FAILURES:
                tally.catches.setdefault(name, result)
                if in_subset:
                    tally.subset_catches[OURS].add(name)
        if in_subset and any(name not in tally.subset_catches[rule] for rule in tolerances.RULES):
            # A rule that rejects the same kernel without its fault has caught nothing.
            for rule in _peer_objections(worker, check) - self._objections_without_fault(worker, check.case):
                tally.subset_catches[rule].add(name)

    def _objections_without_fault(self, worker: Worker, case: Case) -> set[str]:
        if case not in self._unfounded:
            self._unfounded[case] = _peer_objections(
                worker, Check(case, _target("host", declared(Tiled(key_block=KEY_BLOCK))))
            )
        return self._unfounded[case]

    def _run_other(self, worker: Worker, check: Check) -> Result:
        result = worker.run(check)
        if check.case in self._subset and check.backend in self._correct:
            objections = _peer_objections(worker, check) | ({OURS} if result.status in FAILURES else set())
            with self._lock:
                self.tally.subset_checks += 1
                self.tally.subset_false_alarms.update(objections)
        return result

    def _count(self, result: Result) -> None:
        tally, name = self.tally, result.backend.removeprefix("selftest:")
        if result.status not in EXECUTED:
            return
        if result.backend == self._zeros.name:
            if result.status == "pass" and result.ratio == 0:
                return  # The reference is all zeros, so zeros are right.
            compared = any(finding.kind in ("mismatch", "bias", "noise") for finding in result.findings)
            tally.zeros.update(
                checks=1, passed=result.status == "pass", invariant_only=bool(result.findings) and not compared
            )
            return
        mark_known(result, self._known_issues)
        tally.correct_checks[name] += 1
        if result.status == "pass":
            tally.budget_used[name] = max(tally.budget_used.get(name, 0), result.ratio or 0)
        elif not result.known:
            tally.false_alarms.append(result)


def _peer_objections(worker: Worker, check: Check) -> set[str]:
    objections = worker.perform(check, tolerances.objections)
    return set(tolerances.RULES) if objections is None else objections


MAX_SHARE_OF_ZEROS = 0.01


def summarize_trial(tally: Tally, context: str, *, with_faults: bool) -> Summary:
    expected_faults = list(FAULTS) if with_faults else []
    missed = [name for name in expected_faults if name not in tally.catches]
    sections = [_correct_kernels(tally), _faults(tally, missed), _peers(tally), _zeros(tally)]
    blind = tally.zeros["passed"] >= MAX_SHARE_OF_ZEROS * max(tally.zeros["checks"], 1)
    caught = f"{len(expected_faults) - len(missed)} of {len(expected_faults)} planted faults caught, "
    alarms = f"{len(tally.false_alarms):,} false alarms in {tally.correct_checks.total():,} checks"
    verdict = (caught if expected_faults else "") + alarms + (", and zeros pass too often" if blind else "")
    outcome = Outcome(int(bool(missed or tally.false_alarms or blind)), verdict)
    return Summary(outcome, [context], [section for section in sections if section.rows or section.items])


def _correct_kernels(tally: Tally) -> Section:
    rows = []
    for name, checks in tally.correct_checks.items():
        alarms = sum(result.backend.removeprefix("selftest:") == name for result in tally.false_alarms)
        rows.append([name, f"{checks:,}", f"{alarms:,}", f"{tally.budget_used.get(name, 0):.2f}"])
    items = [Item(f"{each.backend} on {each.case}", failure_lines(each)) for each in tally.false_alarms[:MAX_ITEMS]]
    return Section("Correct kernels", ["kernel", "checks", "false alarms", "budget used"], sorted(rows), items)


def _faults(tally: Tally, missed: list[str]) -> Section:
    rows = [
        [name, ", ".join(sorted({finding.kind for finding in result.findings})), result.case]
        for name in FAULTS
        if (result := tally.catches.get(name))
    ]
    items = [Item(f"MISSED: {name}", [FAULTS[name].__doc__ or ""]) for name in missed]
    return Section("Planted faults", ["fault", "findings", "first caught on"], rows, items)


def _peers(tally: Tally) -> Section:
    rows = [
        [
            rule,
            f"{len(caught)} of {len(DENSE_FAULTS)}",
            f"{tally.subset_false_alarms[rule]:,} of {tally.subset_checks:,}",
        ]
        for rule, caught in tally.subset_catches.items()
        if tally.subset_checks
    ]
    return Section(
        f"Rules compared, on {len(peer_subset())} cases of smoke", ["rule", "faults caught", "false alarms"], rows
    )


def _zeros(tally: Tally) -> Section:
    zeros = tally.zeros
    text = f"passes {zeros['passed']:,} of {zeros['checks']:,} checks"
    text += f"; without the invariants it would pass {zeros['invariant_only']:,} more"
    return Section("A kernel that returns zeros", items=[Item(text)])
