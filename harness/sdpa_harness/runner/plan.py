"""Plans a run for the command line and pytest: its header, and its checks (a case, a backend and a guard) in order.

A guard is a workaround that wraps the backend. Each case runs without one too.
"""

import itertools
import os
import subprocess
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timezone

from sdpa_cases import Case, suite
from sdpa_cases.features import KEYWORDS
from sdpa_cases.generate.factors import KERNELS
from sdpa_cases.generate.order import Pairs
from sdpa_cases.suites import in_running_order
from sdpa_cases.suites.plain import plain_calls, plain_requests
from sdpa_harness import __version__
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import UsageError
from sdpa_harness.guard_specs import only_avoids_kernels
from sdpa_harness.results.baseline import Baseline, find_baseline
from sdpa_harness.results.judge import Judge
from sdpa_harness.results.known_issues import KnownIssue, load_known_issues
from sdpa_harness.results.records import EXECUTED, Reach, Result, RunHeader, case_of
from sdpa_harness.runner.base_branch import BaseBranch
from sdpa_harness.runner.request import DEFAULT_SUITE, Request
from sdpa_harness.runner.worker import Probe, Worker
from sdpa_harness.targets import Target

# A guard's cost is measured on at most this many cases: more if they come from real programs or models, else fewer.
_MEASURED_REAL_CASES, _MEASURED_CASES = 200, 12


class TimeLimit:
    """Implements `--minutes`: it puts the checks that cover most first, and reports how far the run got."""

    def __init__(self, minutes: float, started: float, checks: Sequence[Check], probe: Probe) -> None:
        """`started` is a reading of `time.monotonic`."""
        self._minutes, self._deadline, self._has_stopped = minutes, started + 60 * minutes, False
        self._backends = probe.backends
        self._checks: dict[Case, list[Check]] = {}
        for check in checks:
            self._checks.setdefault(check.case, []).append(check)
        self._pairs = Pairs({case: self._supporting_backends(own) for case, own in self._checks.items()})

    def _supporting_backends(self, checks: Iterable[Check]) -> set[str]:
        """Backends that support every call cover the same pairs of axis values, and count as one."""
        names = set()
        for check in checks:
            facts = self._backends[check.backend.name]
            if not facts.why_unavailable and check.case.id not in facts.declined:
                names.add("math" if facts.supports_every_call else check.backend.name)
        return names

    def ordered(self, worker: Worker) -> list[Check]:
        """The plainest cases that a backend takes come first, and then `smoke`."""
        backends = dict.fromkeys(check.backend for own in self._checks.values() for check in own)
        plain, smoke = [*plain_calls(), *plain_requests()], suite("smoke")
        others = [
            each for each in backends if each.name not in KERNELS and not self._backends[each.name].chooses_a_kernel
        ]
        fitted = zip(plain, *(worker.nearest(backend, plain) for backend in others), strict=True)
        counts = {case: len(own) for case, own in self._checks.items()}
        cases = [
            case
            for case in itertools.chain(*fitted)
            if case in counts and self._supporting_backends(self._checks[case])
        ]
        first = {*smoke, *(case for backend in others for case in worker.nearest(backend, smoke) if case)}
        cases += self._pairs.order_by_coverage(counts, first, cheap_first=bool(others))
        return [check for case in dict.fromkeys(cases) for check in self._checks[case]]

    def stop_if_past_deadline(self) -> bool:
        if time.monotonic() >= self._deadline:
            self._has_stopped = True
        return self._has_stopped

    def reach(self, results: Iterable[Result]) -> Reach | None:
        """Returns None unless the deadline kept a check from running. Only what was executed counts."""
        if not self._has_stopped:
            return None
        status = {result.key: result.status for result in results}
        unguarded = [check for own in self._checks.values() for check in own if check.guard is None]
        passed = [check for check in unguarded if status.get(check.key) == "pass"]
        covered = ((check.case, name) for check in passed for name in self._supporting_backends([check]))
        return Reach(
            minutes=self._minutes,
            cases=len({check.case for check in unguarded if status.get(check.key) in EXECUTED}),
            planned_cases=len(self._checks),
            pairs=self._pairs.count_for(covered),
            planned_pairs=self._pairs.count(self._checks),
        )


class Plan:
    """The checks for a request's cases. Whatever needs torch is asked of `worker`. `started` is a monotonic time."""

    def __init__(self, request: Request, cases: list[Case], worker: Worker, started: float) -> None:
        if request.patches and not any(case.problem.is_model for case in cases):
            raise UsageError("a patch acts on a model; name one with --model, or choose --suite models")
        guards = [request.target(name) for name in request.named_guards if name != "none"]
        self.probe = probe = worker.probe(
            list(map(request.target, request.backends or request.required)),
            of_suite=None if request.backends else request.suite or DEFAULT_SUITE,
            guards=guards if request.named_guards else None,
            cases=cases,
            fitted_suite=request.fitted_suite if request.backends else None,
            callables=request.callables,
        )
        issues = load_known_issues(request.known_issues, probe.built_in_backends)
        self.known_issues = [issue for issue in issues if issue.applies_in(probe.environment)]
        _refuse_missing_backends(request, probe, worker)
        baseline = find_baseline(request.baseline, probe.environment.platform)
        # A backend that was named, or that this platform used to have, is reported check by check when it is missing.
        expected = set(request.backends)
        if baseline and baseline.header.environment.platform == probe.environment.platform:
            expected |= {old.backend for old in baseline.results.values() if old.status == "pass"}
        added_cases = {}
        for name, facts in probe.backends.items():
            if name in expected or not facts.why_unavailable:
                added_cases[name] = dict.fromkeys(facts.added_cases)
            if name in request.backends and request.fitted_suite and facts.declined:
                added_cases[name] |= dict.fromkeys(no_longer_supported(worker, Target(name), None, baseline, cases))

        self.header = _header(
            request, [*cases, *itertools.chain(*added_cases.values())], probe, baseline, self.known_issues
        )
        checks = _checks(request, cases, added_cases, probe)
        if all(map(request.only_diagnoses, added_cases)):
            self.header.guards = []
        elif any(check.case.problem.can_be_guarded for check in checks):
            planned = {check.guard.name for check in checks if check.guard}
            self.header.idle_guards = [name for name in probe.guarded_cases if name not in planned]
        checks = [check for group in by_problem(checks)[request.shard_slice()] for check in group]
        self.judge = Judge(self.header, baseline, (check.key for check in checks))
        self.base = BaseBranch(request.base, self.header, [check.key for check in checks]) if request.base else None
        self.header.base_changes = self.base.changes if self.base else []
        self.time_limit = TimeLimit(request.minutes, started, checks, probe) if request.minutes else None
        self.checks = self.time_limit.ordered(worker) if self.time_limit else checks

    def is_newly_accepted(self, result: Result, ungated: Result | None) -> bool:
        """`ungated` is the same check without its guard."""
        if not (self.base and self.base.would_fail(result, ungated)):
            return False
        return not self.judge.check(result, ungated if result.guard == self.header.gate else None).fails_the_job


def _refuse_missing_backends(request: Request, probe: Probe, worker: Worker) -> None:
    """Raises if a required backend is unavailable, or if all are."""
    missing = [name for name in request.required if name in probe.unavailable]
    if len(probe.unavailable) == len(probe.backends):
        missing += probe.backends
    if missing:
        name, usual = missing[0], worker.probe(of_suite=DEFAULT_SUITE).backends
        choices = ", ".join(other for other, facts in usual.items() if not facts.why_unavailable)
        raise UsageError(f"the backend {name} is unavailable ({probe.unavailable[name]}); choose from {choices}")


def no_longer_supported(
    worker: Worker, backend: Target, guard: str | None, baseline: Baseline | None, planned: Sequence[Case]
) -> list[Case]:
    """Returns the baseline's passing cases that the backend now rules out. They would vanish from the run unnoticed."""
    if baseline is None:
        return []
    planned_ids = {case.id for case in planned}
    passes = (old for old in baseline.results.values() if old.status == "pass" and old.case not in planned_ids)
    cases = [case_of(old.case) for old in passes if (old.backend, old.guard) == (backend.name, guard)]
    return [case for case, nearest in zip(cases, worker.nearest(backend, cases), strict=True) if nearest != case]


def _header(
    request: Request, cases: Sequence[Case], probe: Probe, baseline: Baseline | None, issues: Sequence[KnownIssue]
) -> RunHeader:
    unused_keywords = {}
    if not request.case_ids and not any(case.problem.features for case in cases):
        featured = {name: facts.features for name, facts in probe.backends.items() if facts.features}
        unused_keywords = {name: sorted({KEYWORDS[each][0] for each in featured[name]}) for name in featured}
    return RunHeader(
        harness=__version__,
        environment=probe.environment,
        suite=request.suite_name,
        where=list(request.where),
        label=request.label,
        started=datetime.now(timezone.utc),
        commit=subprocess.getoutput("git rev-parse --verify --quiet HEAD 2>/dev/null") or None,
        job_url=_job_url(),
        guards=list(probe.guarded_cases),
        patches=list(dict.fromkeys(request.patches)),
        required=list(request.required),
        backends=list(request.backends),
        gate=request.gate,
        fail_on=list(request.fail_on),
        baseline=request.baseline,
        baseline_file=str(baseline.path) if baseline else None,
        known_issues=list(map(str, request.known_issues)),
        issues={issue.id: issue.note for issue in issues},
        timeout=request.timeout,
        unavailable=probe.unavailable,
        conventions={name: facts.conventions for name, facts in probe.backends.items() if facts.conventions},
        shard=request.shard,
        repeat=request.repeat,
        takes={name: facts.supported_values for name, facts in probe.backends.items() if facts.supported_values},
        unused_keywords=unused_keywords,
        reference=probe.reference,
        code=probe.code,
    )


def _job_url() -> str | None:
    if "GITHUB_RUN_ID" in os.environ:
        return os.path.expandvars("$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID")
    return os.environ.get("CI_JOB_URL")  # GitLab sets this.


def _checks(request: Request, cases: list[Case], added: Mapping[str, Collection[Case]], probe: Probe) -> list[Check]:
    """Returns all shards' checks. `added` has each backend to run, with the cases that it gets besides `cases`."""
    common = set(cases)
    if any(added.values()):
        cases = in_running_order([*cases, *itertools.chain(*added.values())])
    cases = request.chosen(cases)  # An added case may match --where even if the case that it replaces does not.
    if request.where and not cases:
        raise UsageError(f"no case has {' and '.join(request.where)}")
    most_measured = _MEASURED_REAL_CASES if any(map(request.is_from_a_program, cases)) else _MEASURED_CASES
    measurable, measured = [case.id for case in cases if not (case.problem.huge or case.problem.is_empty)], {}
    for guard, guarded in probe.guarded_cases.items():  # The sample is spread out, and the same in every shard.
        ids = [case_id for case_id in measurable if case_id in guarded]
        measured[guard] = set(ids[:: 1 + len(ids) // most_measured])
    named, checks = {"default", *request.backends, *request.required}, []
    targets = {name: request.target(name) for name in (*added, *probe.guarded_cases)}
    for case in cases:
        guards = [guard for guard, guarded in probe.guarded_cases.items() if case.id in guarded]
        model = request.callables.get(case.problem.function)
        for name in added:
            facts, backend = probe.backends[name], targets[name]
            if case not in common and case not in added[name]:
                continue
            comes_with_the_suite = name not in request.backends and request.suite in facts.suites
            if comes_with_the_suite and facts.is_packed != case.problem.is_packed:
                continue
            checks.append(Check(case, backend, is_extra=name not in named, pickled_model=model))
            for guard in () if request.only_diagnoses(name) else guards:
                # Avoiding a kernel matters only if the backend lets torch choose one, as a user's may.
                is_named = guard in request.named_guards
                may_choose = facts.chooses_a_kernel or (is_named and name not in probe.built_in_backends)
                if may_choose or not only_avoids_kernels(guard):
                    is_extra = name not in named or not is_named
                    checks.append(Check(case, backend, targets[guard], case.id in measured[guard], is_extra, model))
    return checks


def by_problem(checks: Sequence[Check]) -> list[list[Check]]:
    """Groups adjacent checks of one problem, which share a reference result and so belong on one worker."""
    return [list(group) for _, group in itertools.groupby(checks, key=lambda check: check.case.problem)]
