"""Turns a request into checks and their results. The command line and pytest share this one path.

Reruns a failure in a fresh process, to learn whether it depends on an earlier call.

Decides which checks run side by side, and which need the machine to themselves.

Spreads jobs over workers.
"""

import itertools
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from sdpa_cases import Case
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.features import KEYWORDS
from sdpa_cases.suites import in_running_order
from sdpa_harness import __version__
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.errors import DeviceBusy, UsageError
from sdpa_harness.results.baseline import Baseline, find_baseline
from sdpa_harness.results.failures import symptom
from sdpa_harness.results.files import checksum
from sdpa_harness.results.judge import Judge
from sdpa_harness.results.known_issues import KnownIssue, load_known_issues, mark_known
from sdpa_harness.results.records import (
    FAILURES,
    UNREPEATABLE,
    CheckKey,
    Finding,
    Result,
    RunHeader,
    avoids_a_kernel,
    case_of,
)
from sdpa_harness.runner.plan import TimeLimit
from sdpa_harness.runner.request import DEFAULT_SUITE, Request
from sdpa_harness.runner.worker import BackendFacts, Survey, Worker
from sdpa_harness.workers.process import WorkerProcess

MAX_THREADS = 4  # More threads in a worker only slow small tensors down.
MEASURED_CASES = 12
MEASURED_REAL_CASES = 200


@dataclass(frozen=True)
class Plan:
    header: RunHeader
    checks: list[Check]
    judge: Judge
    known_issues: list[KnownIssue]  # These apply in the run's environment.
    time_limit: TimeLimit | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _checked_out_commit() -> str | None:
    done = shutil.which("git") and subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
    return done.stdout.strip() if done and not done.returncode else None


class Session:
    def __init__(
        self,
        request: Request,
        *,
        jobs: int | None = 1,
        sessions_on_machine: int = 1,
        first_slot: int = 0,
        spread: bool = False,
        head_start: bool = False,
    ) -> None:
        """If `jobs` is None there are up to two workers, or one for each GPU if that is more.

        With `spread`, the work is not the request's own cases, so their number does not limit the jobs. With
        `head_start`, a worker imports torch while the suite is built.
        """
        self.request, self._started = request, time.monotonic()
        self._known_issues = load_known_issues(list(map(Path, request.known_issues)))
        self._workers = [Worker(request.device, 1, request.timeout, first_slot, request.repeat)] if head_start else []
        try:
            self.cases = request.cases()
        except BaseException:
            self.close()
            raise
        self._most_jobs = (
            jobs if spread and jobs else len({case.problem for case in self.cases if not case.problem.huge}) or 1
        )
        self._one_for_each_device = jobs is None
        self._jobs = min(jobs or min(2, usable_cores()), self._most_jobs)
        self._threads = min(MAX_THREADS, max(1, usable_cores() // (self._jobs * sessions_on_machine)))
        self._first_slot = first_slot
        for worker in self._workers:
            worker.threads = self._threads
        self._confirmer, self._checksum = Confirmer(), cache(checksum)
        self._fitted: set[str] = set()  # A test has had a case moved for these backends.

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    @cached_property
    def _survey(self) -> Survey:
        request = self.request
        return self.workers()[0].survey(
            list(map(Target, request.backends or request.required)),
            of_suite=None if request.backends else request.suite or DEFAULT_SUITE,
            guards=self._chosen_guards(),
            cases=self.cases,
            fitted_suite=request.fitted_suite if request.backends else None,
        )

    @property
    def backends(self) -> dict[str, BackendFacts]:
        return self._survey.backends

    @cached_property
    def plan(self) -> Plan:
        request, survey = self.request, self._survey
        names = list(survey.backends)
        if request.known_issues:  # Only now is it known which backends they may name.
            load_known_issues(list(map(Path, request.known_issues)), survey.built_in_backends)
        self._refuse_missing(request.required, survey)
        if survey.unavailable.keys() >= set(names):
            self._refuse_missing(names, survey)
        if self._one_for_each_device:
            self._jobs = max(self._jobs, min(survey.devices, self._most_jobs))
        environment = survey.environment
        baseline = find_baseline(request.baseline, environment.platform)
        # A backend that was named, or that this platform used to have, is reported check by check when it is missing.
        expected = set(request.backends)
        if baseline and baseline.header.environment.platform == environment.platform:
            expected |= {old.backend for old in baseline.results.values() if old.status == "pass"}
        issues = [issue for issue in self._known_issues if issue.applies_in(environment)]
        names = [name for name in names if name in expected or name not in survey.unavailable]
        header = RunHeader(
            harness=__version__,
            environment=environment,
            suite=request.suite_name,
            where=list(request.where),
            label=request.label,
            started=datetime.now(timezone.utc),
            commit=_checked_out_commit(),
            guards=list(survey.guarded_cases),
            required=list(request.required),
            backends=list(request.backends),
            gate=request.gate,
            fail_on=list(request.fail_on),
            baseline=request.baseline,
            baseline_file=str(baseline.path) if baseline else None,
            known_issues=list(map(str, request.known_issues)),
            issues={issue.id: issue.note for issue in issues},
            timeout=request.timeout,
            unavailable=survey.unavailable,
            conventions={name: facts.conventions for name, facts in survey.backends.items() if facts.conventions},
            shard=request.shard,
            repeat=request.repeat,
            takes={name: facts.levels for name, facts in survey.backends.items() if facts.levels},
            unused_keywords=self._unused_keywords(survey),
            reference=survey.reference,
            code=survey.code,
        )
        checks = self._checks(names, survey, baseline)
        judge = Judge(header, baseline, (check.key for check in checks))
        if request.minutes is None:
            return Plan(header, checks, judge, issues)
        limit = TimeLimit(request.minutes, self._started, checks, survey.backends)
        return Plan(header, limit.ordered(), judge, issues, limit)

    def cases_of_shard(self) -> list[Case]:
        problems = set(list(dict.fromkeys(case.problem for case in self.cases))[self.request.shard_slice()])
        return [case for case in self.cases if case.problem in problems]

    @cached_property
    def _identities(self) -> set[int]:
        return set(map(id, self.cases))

    def has_given(self, case: object) -> bool:
        """Returns whether this very object is one of the suite's. An equal case that a test has made is not."""
        return id(case) in self._identities

    def run_fitted(self, check: Check) -> list[Result]:
        """Makes a test's check. If the backend declines a case of a fitted suite, the nearest case is checked too."""
        results = [self.run_check(check)]
        if results[0].status == "unsupported" and self.request.fitted_suite and self.has_given(check.case):
            cases = [case for case in self.workers()[0].nearest(check.backend, [check.case]) if case]
            if check.backend.name not in self._fitted:
                self._fitted.add(check.backend.name)
                cases += self._no_longer_taken(check.backend, check.key.guard, self.plan.judge.baseline)
            results += [self.run_check(replace(check, case=case)) for case in cases if case != check.case]
        return results

    def _no_longer_taken(self, backend: Target, guard: str | None, baseline: Baseline | None) -> list[Case]:
        """Returns the baseline's passes that the backend now rules out. Fitting would drop them without a word."""
        passes = (old for old in (baseline.results.values() if baseline else ()) if old.status == "pass")
        given = {case.id for case in self.cases}
        cases = [
            case_of(old.case)
            for old in passes
            if (old.backend, old.guard) == (backend.name, guard) and old.case not in given
        ]
        nearest = self.workers()[0].nearest(backend, cases) if cases else []
        return [case for case, moved in zip(cases, nearest, strict=True) if moved != case]

    def run_plan(self, done: Collection[CheckKey] = ()) -> Generator[Result, None, None]:
        run = self.plan.time_limit.limited(self.run_on) if self.plan.time_limit else self.run_on
        return run_checks([check for check in self.plan.checks if check.key not in done], self.workers(), run)

    def run_check(self, check: Check) -> Result:
        return next(self.run_on(self.workers()[0], [check]))

    def workers(self) -> list[Worker]:
        request = self.request
        while len(self._workers) < self._jobs:
            slot = self._first_slot + len(self._workers)
            self._workers.append(Worker(request.device, self._threads, request.timeout, slot, request.repeat))
        return self._workers

    def _chosen_guards(self) -> list[Target] | None:
        request = self.request
        names = dict.fromkeys([*request.guards, *([request.gate] if request.gate else [])])
        return [Target(name) for name in names if name != "none"] if names else None

    def _refuse_missing(self, needed: Sequence[str], survey: Survey) -> None:
        for name in needed:
            if reason := survey.unavailable.get(name):
                usual = self.workers()[0].survey(of_suite=DEFAULT_SUITE).backends
                choices = ", ".join(other for other, facts in usual.items() if not facts.why_unavailable)
                raise UsageError(f"the backend {name} is unavailable ({reason}); choose from {choices}")

    def _checks(self, names: list[str], survey: Survey, baseline: Baseline | None) -> list[Check]:
        request, checks, given = self.request, [], set(self.cases)
        added = {name: dict.fromkeys(survey.backends[name].added_cases) for name in names}
        for name in request.backends if request.fitted_suite else ():
            if survey.backends[name].declined:
                added[name] |= dict.fromkeys(self._no_longer_taken(Target(name), None, baseline))
        more = [case for name in names for case in added[name]]
        cases = in_running_order([*self.cases, *more]) if more else self.cases
        named = {"default", *request.backends, *request.required}
        # This comes after the fitting, which may move a case into the conditions or out of them.
        if not (cases := self.request.chosen(cases)) and self.request.where:
            raise UsageError(f"no case has {' and '.join(self.request.where)}")
        measured = {guard: self._measured(cases, case_ids) for guard, case_ids in survey.guarded_cases.items()}
        for case in cases:
            guards = [guard for guard, case_ids in survey.guarded_cases.items() if case.id in case_ids]
            for name in names if case in given else [name for name in names if case in added[name]]:
                facts = survey.backends[name]
                comes_with_the_suite = name not in self.request.backends and self.request.suite in facts.suites
                if comes_with_the_suite and facts.is_packed != isinstance(case.problem, PackedProblem):
                    continue
                checks.append(Check(case, Target(name), is_extra=name not in named))
                for guard in [guard for guard in guards if self._can_act(guard, name)]:
                    is_extra = name not in named or guard not in (*request.guards, request.gate)
                    checks.append(Check(case, Target(name), Target(guard), case.id in measured[guard], is_extra))
        return [check for group in by_problem(checks)[self.request.shard_slice()] for check in group]

    def _unused_keywords(self, survey: Survey) -> dict[str, list[str]]:
        if self.request.case_ids or any(case.problem.features for case in self.cases):
            return {}
        featured = {name: facts.features for name, facts in survey.backends.items() if facts.features}
        return {name: sorted({KEYWORDS[each][0] for each in features}) for name, features in featured.items()}

    def _can_act(self, guard: str, backend: str) -> bool:
        """Returns whether the guard can matter. Avoiding a kernel needs a backend that lets torch choose one."""
        named = guard in (*self.request.guards, self.request.gate)
        may_ask_torch = named and backend not in self._survey.built_in_backends
        return not avoids_a_kernel(guard) or self.backends[backend].chooses_a_kernel or may_ask_torch

    def _measured(self, cases: Sequence[Case], guarded: Collection[str]) -> set[str]:
        """Returns the ids on which a guard's cost is measured: spread over the suite, and the same in every shard."""
        plain = [case for case in cases if case.id in guarded and not (case.problem.huge or case.problem.is_empty)]
        real = self.request.capture or any(isinstance(case.problem, ModelProblem) for case in plain)
        return {case.id for case in plain[:: 1 + len(plain) // (MEASURED_REAL_CASES if real else MEASURED_CASES)]}

    def run_on(self, worker: Worker, checks: Sequence[Check]) -> Iterator[Result]:
        unanswered: set[CheckKey] = set()  # A guard's cost needs an answer with the guard and one without it.
        for check, result, history in worker.run_all(checks):
            result = self._settled(worker, check, result, history)
            if result.status not in ("pass", "fail"):
                unanswered.add(check.key)
            elif check.measured and check.key.unguarded() not in unanswered:
                result.cost = worker.measure_cost(check)
            yield result

    def _settled(self, worker: Worker, check: Check, result: Result, history: Sequence[Case]) -> Result:
        plan, request = self.plan, self.request
        mark_known(result, plan.known_issues)
        if result.status in FAILURES and not result.known:
            result = self._confirmer.confirm(worker, check, result, history)
            mark_known(result, plan.known_issues)
        if result.files:
            result.files = {file: self._checksum(Path(file)) for file in result.files}
        if request.capture and (request.case_ids or check.case in request.modules):
            result.captured = "extra" if check.is_extra else "asked"
        if result.is_wrong or (result.status != "pass" and plan.judge.check(result).fails_the_job):
            result.rerun, result.modules = plan.header.command(result), tuple(request.modules.get(check.case, ()))
        return result


# A fresh process costs seconds on a GPU. Once this many of a backend's failures have stood alone, the rest are trusted.
MAX_NEEDLESS_RERUNS = 8


class Confirmer:
    def __init__(self) -> None:
        self._needless: Counter[str] = Counter()

    def confirm(self, worker: Worker, check: Check, failure: Result, history: Sequence[Case]) -> Result:
        """Returns the failure, with what reruns show. `history` is what the process had run before the check."""
        case = check.case
        if any(finding.kind in UNREPEATABLE for finding in failure.findings):
            return failure
        is_routine = failure.status != "crash" and not (case.after or failure.is_unjudged)
        if is_routine and self._needless[failure.backend] >= MAX_NEEDLESS_RERUNS:
            return failure

        def afresh(after: Case | None) -> Result:
            worker.retire_process()
            return worker.run(replace(check, case=replace(case, after=after)))

        if _repeats(alone := afresh(None), failure):
            self._needless[failure.backend] += 1
            return failure
        # Where it fails in another way alone, both are kept, so that an excuse for one does not cover the other.
        how = "fails in another way" if alone.findings else "passes"
        for suspect in _suspects(case, history):
            if _repeats(afresh(suspect), failure):
                failure.reproducer = replace(case, after=suspect).id
                failure.findings.append(Finding("earlier_call", f"it {how} alone, and fails after {suspect.id}"))
                break
        else:
            message = f"it {how} alone in a fresh process: it is flaky, or depends on several earlier calls"
            failure.findings.append(Finding("not_reproduced", message))
        seen = set(map(symptom, failure.findings))
        failure.findings += [each for each in alone.findings if symptom(each) not in seen]
        worker.retire_process()  # Otherwise what the suspect left behind would fail the next checks too.
        return failure


def _repeats(rerun: Result, failure: Result) -> bool:
    unexplained = [finding for finding in failure.findings if not finding.known]
    return bool(rerun.findings) and set(map(symptom, unexplained)) <= set(map(symptom, rerun.findings))


def _suspects(case: Case, history: Sequence[Case]) -> list[Case]:
    """Returns earlier calls to try: the case's own, the first and last of equal shape, and the very last."""
    calls = [replace(call, after=None) for earlier in history for call in earlier.calls()]
    alike = [call for call in calls if _shapes(call) == _shapes(case)]
    return list(dict.fromkeys([*([case.after] if case.after else []), *alike[:1], *alike[-1:], *calls[-1:]]))


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [case.problem.shape(tensor) for tensor in "qkv"]


def by_problem(checks: Sequence[Check]) -> list[list[Check]]:
    """Groups adjacent checks of one problem, which share a reference and so belong on one worker."""
    return [list(group) for _, group in itertools.groupby(checks, key=lambda check: check.case.problem)]


def run_checks(
    checks: Sequence[Check], workers: Sequence[Worker], run: Callable[[Worker, list[Check]], Iterable[Result]]
) -> Generator[Result, None, None]:
    """Yield what `run` gives for each problem, as it arrives. Stopping early leaves the workers fit only to close."""
    by_key = {check.key: check for check in checks}
    crowded_out = [check for check in checks if check.case.problem.needs_much_memory]

    groups = by_problem([check for check in checks if not check.case.problem.needs_much_memory])
    with closing(spread(iter(groups), workers, run)) as results:
        for result in results:
            if result.status == "out_of_memory" and len(workers) > 1:
                crowded_out.append(by_key[result.key])
            else:
                yield result
    if crowded_out:
        for worker in workers:
            worker.retire_process()
        yield from spread(iter([crowded_out]), workers, run)  # It is one job, so one worker has the machine.


Job = TypeVar("Job")
Answer = TypeVar("Answer")
AnyWorker = TypeVar("AnyWorker", bound=WorkerProcess)


def spread(
    pending: Iterator[Job], workers: Sequence[AnyWorker], work: Callable[[AnyWorker, Job], Iterable[Answer]]
) -> Generator[Answer, None, None]:
    """Gives each worker the next job when it is free, and yields their answers as they arrive.

    A worker that cannot open its device drops out and leaves its job to the others. Only the last one's failure counts.
    """
    remaining = list(workers)
    left_over: list[tuple[Job, int]] = []  # Each of these jobs has given so many answers already.

    def drive(worker: AnyWorker, jobs: Iterator[tuple[Job, int]], alone: bool) -> Iterator[Answer]:
        for job, given in jobs:
            try:
                for answer in itertools.islice(work(worker, job), given, None):
                    given += 1
                    yield answer
            except DeviceBusy:
                if alone:
                    raise
                print("a worker cannot open the device, which is held or full; going on with fewer", file=sys.stderr)
                worker.retire_process()
                remaining.remove(worker)
                left_over.append((job, given))
                return

    jobs: Iterator[tuple[Job, int]] = zip(pending, itertools.repeat(0))  # Unlike a generator, threads can share it.
    while True:
        drivers = remaining.copy() or workers[:1]
        yield from _side_by_side([drive(worker, jobs, len(drivers) == 1) for worker in drivers], workers)
        if not left_over:
            return
        jobs = itertools.chain(left_over.copy(), jobs)
        left_over.clear()


def _side_by_side(streams: Sequence[Iterator[Answer]], workers: Sequence[AnyWorker]) -> Generator[Answer, None, None]:
    """Reads each stream in a thread of its own. An exception interrupts the workers."""
    arrivals: queue.SimpleQueue[Answer | Exception | None] = queue.SimpleQueue()

    def read(stream: Iterator[Answer]) -> None:
        try:
            for answer in stream:
                arrivals.put(answer)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threads = [threading.Thread(target=read, args=(stream,), daemon=True) for stream in streams]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while (arrival := arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    except BaseException:
        for worker in workers:
            worker.interrupt()
        raise
    finally:
        for thread in threads:
            thread.join()
