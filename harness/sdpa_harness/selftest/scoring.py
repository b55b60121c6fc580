"""Runs the harness on correct kernels and on kernels with deliberate bugs, and reports misses and false alarms."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from sdpa_cases import Case, generate, suite
from sdpa_cases.generate.order import Pairs, tiles
from sdpa_cases.suites.decode import far_blocks, with_features
from sdpa_cases.suites.sweeps import pr_sweeps
from sdpa_harness.backends.declarations import supports
from sdpa_harness.checks.check import Check
from sdpa_harness.report.causes import MAX_ITEMS, failure_lines
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.results.judge import Outcome
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import EXECUTED, FAILURES, Result
from sdpa_harness.runner.session import Session, run_checks
from sdpa_harness.runner.worker import Worker
from sdpa_harness.selftest import tolerances
from sdpa_harness.selftest.paged import Flattening, Paged
from sdpa_harness.selftest.planted import DENSE_FAULTS, FAULTS, FEATURE_FAULTS, PACKED_FAULTS, declared, planted
from sdpa_harness.selftest.tiled import KEY_BLOCK, Tiled
from sdpa_harness.selftest.variants import FEATURE_VARIANTS, NOT_RUN_ON_PR, VARIANTS
from sdpa_harness.targets import Target

OUR_RULE = "sdpa-harness"
MAX_SHARE_OF_ZEROS = 0.01  # A kernel that returns zeros must pass less than this share of its checks.
_TINY_TILES, _VARIED_CASES = 16, 100
_QUICK_EVERY = 11  # --quick runs the correct kernels on one in this many cases of `features` and `decode`.


def returns_zeros(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: object) -> torch.Tensor:
    zero = sum(0 * tensor[..., :0].sum() for tensor in (query, key, value))  # This makes autograd return zeros.
    return query.new_zeros(*query.shape[:3], value.shape[3]) + zero


def _target(name: str, kernel: Callable[..., Any]) -> Target:
    return Target(f"selftest:{name}", cloudpickle.dumps(kernel))


@dataclass
class Score:
    # For each correct kernel, this lists each check's error divided by the allowed error. A failed check counts as 0.
    budget_used: dict[str, list[float]] = field(default_factory=dict)
    false_alarms: list[Result] = field(default_factory=list)
    catches: dict[str, Result] = field(default_factory=dict)  # Each fault maps to its first failing result.
    zeros: Counter[str] = field(default_factory=Counter)  # The keys are checks, passed and invariant_only.
    # Several rules for passing are compared on `compared_cases`: our error budget, and other projects' tolerances.
    compared_cases: set[Case] = field(default_factory=set)
    catches_by_rule: dict[str, set[str]] = field(default_factory=dict)
    # For each check of a correct kernel, these are the rules that reject it.
    wrongly_rejecting: list[set[str]] = field(default_factory=list)


class SelfTest:
    def __init__(self, session: Session) -> None:
        self.score = Score(catches_by_rule={rule: set() for rule in (OUR_RULE, *tolerances.RULES)})
        self._session = session
        self._known_issues = session.plan.known_issues  # Planning needs a worker, so it is done while they are idle.
        self._correct = {name: _target(name, declared(kernel)) for name, kernel in VARIANTS.items()}
        self._faults = {_target(name, planted(name)): name for name in FAULTS}
        self._zeros = _target("zeros", supports(unusual_calls=False)(returns_zeros))
        self._faultless = _target("faultless", declared(Tiled(key_block=KEY_BLOCK)))
        self._rules_rejecting_faultless: dict[Case, set[str]] = {}

    def plan_random(self, cases: Sequence[Case]) -> list[Check]:
        targets = [*self._correct.values(), Target("math"), Target("cpu"), self._zeros]
        checks = [Check(case, target) for case in cases for target in targets]
        featured_cases = list(filter(None, map(generate.with_random_features, cases)))
        return checks + self._plan(featured_cases, [], FEATURE_VARIANTS, every=1)

    def plan_suites(self, *, quick: bool) -> list[Check]:
        every = _QUICK_EVERY if quick else 1
        dense = [case for case in suite("features") if not case.problem.is_packed]
        packed = [case for case in suite("decode") if case.problem.is_packed]
        # The rarer kinds come first, or a fault that only they catch would first run on all the other cases.
        rare = [next(far_blocks()), *with_features(), *(case for case in packed if case.problem.is_replay)]
        packed = list(dict.fromkeys(rare + packed))
        checks = self._plan_pr(quick=quick) + self._plan(dense, FEATURE_FAULTS, FEATURE_VARIANTS, every)
        return checks + self._plan(packed, PACKED_FAULTS, {"paged": Paged(), "flattening": Flattening()}, every)

    def _plan_pr(self, *, quick: bool) -> list[Check]:
        """Returns the checks of the suite `pr`. To catch faults early, `smoke`, varied, tiny and rare cases lead."""
        cases, smoke, swept = suite("pr"), set(suite("smoke")), set(pr_sweeps())
        problems = list(dict.fromkeys(case.problem for case in cases))
        counts = Counter(axis for problem in problems for axis in vars(problem).items())
        problems.sort(key=lambda problem: -sum(1 / counts[axis] for axis in vars(problem).items()))
        rank = {problem: position for position, problem in enumerate(problems)}
        on_smoke, on_the_rest = [*self._correct.values(), self._zeros], []
        if not quick:
            on_the_rest = [*(each for name, each in self._correct.items() if name not in NOT_RUN_ON_PR), self._zeros]
            # A tolerance on one call's outputs can judge neither dropout nor the effect of an earlier call.
            self.score.compared_cases = {case for case in smoke if not (case.problem.dropout or case.after)}
        checks, faulty = [], [target for target, name in self._faults.items() if name in DENSE_FAULTS]
        by_coverage = Pairs(dict.fromkeys(cases, ("any",))).order_by_coverage(dict.fromkeys(cases, 1), first=smoke)
        varied = set(by_coverage[: len(smoke) + _VARIED_CASES])
        tiny = {case for case in swept if tiles(case) <= _TINY_TILES and not case.problem.grads}
        groups = (smoke, varied, tiny, swept)
        for case in sorted(cases, key=lambda case: ([case not in each for each in groups], rank[case.problem])):
            checks += [Check(case, target) for target in (on_smoke if case in smoke else on_the_rest) + faulty]
        return checks

    def _plan(self, cases: list[Case], faults: list[str], correct: dict[str, Any], every: int) -> list[Check]:
        """Returns the checks of the faults on all cases, and of the correct kernels on each `every`-th case."""
        faulty = [target for target, name in self._faults.items() if name in faults]
        checks, everything = [], faulty + [_target(name, declared(kernel)) for name, kernel in correct.items()]
        for number, case in enumerate(cases):
            checks += [Check(case, target) for target in (faulty if number % every else everything)]
        return checks

    def run(self, checks: Sequence[Check], advance: Callable[[], None]) -> None:
        def run_each(worker: Worker, group: list[Check]) -> Iterator[Result]:
            for check in group:
                advance()
                if check.backend in self._faults:
                    self._run_fault(worker, check)
                else:
                    yield self._run_correct_or_zeros(worker, check)

        # This case needs much memory, so it would run last, and its fault would first run on all the others.
        far = next(far_blocks())
        for part in ([each for each in checks if each.case == far], [each for each in checks if each.case != far]):
            with closing(run_checks(part, self._session.workers(), run_each)) as results:
                for result in results:
                    self._count(result)

    def _run_fault(self, worker: Worker, check: Check) -> None:
        """Runs the check, unless its fault has been caught already."""
        name, case, by_rule = self._faults[check.backend], check.case, self.score.catches_by_rule
        is_compared = case in self.score.compared_cases
        if name not in (by_rule[OUR_RULE] if is_compared else self.score.catches):
            result = worker.run(check)
            if result.status in FAILURES:
                self.score.catches.setdefault(name, result)
                if is_compared:
                    by_rule[OUR_RULE].add(name)
        if is_compared and any(name not in by_rule[rule] for rule in tolerances.RULES):
            # A rule that rejects the same kernel without its fault has caught nothing.
            if case not in self._rules_rejecting_faultless:
                self._rules_rejecting_faultless[case] = _rejecting_rules(worker, Check(case, self._faultless))
            for rule in _rejecting_rules(worker, check) - self._rules_rejecting_faultless[case]:
                by_rule[rule].add(name)

    def _run_correct_or_zeros(self, worker: Worker, check: Check) -> Result:
        result = worker.run(check)
        if check.case in self.score.compared_cases and check.backend in self._correct.values():
            rules = _rejecting_rules(worker, check)
            if result.status in FAILURES:
                rules.add(OUR_RULE)
            self.score.wrongly_rejecting.append(rules)
        return result

    def _count(self, result: Result) -> None:
        score, name, passed = self.score, result.backend, result.status == "pass"
        if result.status not in EXECUTED:
            return
        if name == self._zeros.name:
            if not (passed and result.ratio == 0):  # Where the reference is all zeros, zeros are right.
                compared = any(finding.kind in ("mismatch", "bias", "noise") for finding in result.findings)
                score.zeros.update(checks=1, passed=passed, invariant_only=bool(result.findings) and not compared)
            return
        mark_known(result, self._known_issues)
        score.budget_used.setdefault(name, []).append((result.ratio or 0) if passed else 0)
        if not (passed or result.known):
            score.false_alarms.append(result)


def _rejecting_rules(worker: Worker, check: Check) -> set[str]:
    rules = worker.call_in_worker(check, tolerances.rejecting_rules)
    return set(tolerances.RULES) if rules is None else rules  # A crash fails under any rule.


def summarize(score: Score, context: str, *, with_faults: bool) -> Summary:
    missed, zeros = [], score.zeros
    verdict = f"{len(score.false_alarms):,} false alarms in {sum(map(len, score.budget_used.values())):,} checks"
    if with_faults:
        missed = [name for name in FAULTS if name not in score.catches]
        verdict = f"{len(FAULTS) - len(missed)} of {len(FAULTS)} planted faults caught, {verdict}"
    zeros_pass = zeros["passed"] >= MAX_SHARE_OF_ZEROS * max(zeros["checks"], 1)
    if zeros_pass:
        verdict += ", and zeros pass too often"
    about_zeros = f"passes {zeros['passed']:,} of {zeros['checks']:,} checks"
    about_zeros += f"; without the invariants it would pass {zeros['invariant_only']:,} more"
    sections = [_correct_kernels_table(score), _faults_table(score, missed), _rules_table(score)]
    sections.append(Section("A kernel that returns zeros", items=[Item(about_zeros)]))
    outcome = Outcome(1 if missed or score.false_alarms or zeros_pass else 0, verdict)
    return Summary(outcome, [context], [section for section in sections if section.rows or section.items])


def _correct_kernels_table(score: Score) -> Section:
    rows, alarms = [], Counter(result.backend for result in score.false_alarms)
    for name, used in score.budget_used.items():
        rows.append([name.removeprefix("selftest:"), f"{len(used):,}", f"{alarms[name]:,}", f"{max(used):.2f}"])
    items = [Item(f"{each.backend} on {each.case}", failure_lines(each)) for each in score.false_alarms[:MAX_ITEMS]]
    return Section("Correct kernels", ["kernel", "checks", "false alarms", "budget used"], sorted(rows), items)


def _faults_table(score: Score, missed: list[str]) -> Section:
    rows = []
    for name in FAULTS:
        if result := score.catches.get(name):
            rows.append([name, ", ".join(sorted({finding.kind for finding in result.findings})), result.case])
    items = [Item(f"MISSED: {name}", [FAULTS[name].__doc__ or ""]) for name in missed]
    return Section("Planted faults", ["fault", "findings", "first caught on"], rows, items)


def _rules_table(score: Score) -> Section:
    rows = []
    for rule, caught in score.catches_by_rule.items():
        alarms = f"{sum(rule in rules for rules in score.wrongly_rejecting):,} of {len(score.wrongly_rejecting):,}"
        rows.append([rule, f"{len(caught)} of {len(DENSE_FAULTS)}", alarms])
    title = f"Rules compared, on {len(score.compared_cases)} cases of smoke"
    return Section(title, ["rule", "faults caught", "false alarms"], rows if score.wrongly_rejecting else [])
