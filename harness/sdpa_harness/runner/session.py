"""Executes a run's checks on worker processes, and reruns each new failure in a fresh process to confirm it."""

import itertools
import os
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import DeviceBusy
from sdpa_harness.guard_specs import only_avoids_kernels
from sdpa_harness.origins import origin_of
from sdpa_harness.results.failures import covers_finding, symptom
from sdpa_harness.results.files import checksum
from sdpa_harness.results.guard_verdicts import is_idle, is_reproducible
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import EXECUTED, FAILURES, UNREPEATABLE, CheckKey, Finding, Result
from sdpa_harness.runner.mix_ups import MixUps
from sdpa_harness.runner.plan import Plan, by_problem, no_longer_supported
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.worker import BackendFacts, Worker
from sdpa_harness.targets import Target

Job = TypeVar("Job")
Output = TypeVar("Output")

_MAX_THREADS = 4  # More threads in a worker only slow small tensors down.
# A fresh process costs seconds on a GPU. Once this many of a backend's failures have repeated, the rest are trusted.
_MAX_CONFIRMED = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Session:
    """A request, its plan, and the workers that execute it."""

    def __init__(
        self,
        request: Request,
        *,
        jobs: int | None = 1,
        sessions_on_machine: int = 1,
        first_slot: int = 0,
        use_all_jobs: bool = False,
        start_early: bool = False,
    ) -> None:
        """If `jobs` is None there are up to two workers, or one for each GPU if that is more.

        With `use_all_jobs`, the caller brings its own work, so the request's few cases do not limit the jobs.
        With `start_early`, a worker imports torch while the suite is built.
        """
        self.request, self._started, self._first_slot = request, time.monotonic(), first_slot
        if request.known_issues:  # A mistake in these files is reported before a worker has spent seconds on imports.
            load_known_issues(request.known_issues)
        self._workers = [Worker(request.device, 1, request.timeout, first_slot, request.repeat)] if start_early else []
        try:
            self.cases = request.cases()
        except BaseException:
            self.close()
            raise
        problems = {case.problem for case in self.cases if not case.problem.huge}
        self._most_jobs = jobs if use_all_jobs and jobs else max(1, len(problems))
        self._one_for_each_device = jobs is None
        self._jobs = min(jobs or min(2, usable_cores()), self._most_jobs)
        self._threads = min(_MAX_THREADS, max(1, usable_cores() // (self._jobs * sessions_on_machine)))
        for worker in self._workers:
            worker.threads = self._threads
        self._checksum = cache(checksum)
        self._confirmed: Counter[str] = Counter()
        self._mix_ups = MixUps()
        self._case_objects = set(map(id, self.cases))
        self._fitted: set[str] = set()  # For these backends, `run_fitted` has already replaced a declined case.

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def workers(self) -> list[Worker]:
        request = self.request
        while len(self._workers) < self._jobs:
            slot = self._first_slot + len(self._workers)
            self._workers.append(Worker(request.device, self._threads, request.timeout, slot, request.repeat))
        return self._workers

    @cached_property
    def plan(self) -> Plan:
        plan = Plan(self.request, self.cases, self.workers()[0], self._started)
        if self._one_for_each_device:
            self._jobs = max(self._jobs, min(plan.probe.devices, self._most_jobs))
        return plan

    @property
    def backends(self) -> dict[str, BackendFacts]:
        return self.plan.probe.backends

    def cases_of_shard(self) -> list[Case]:
        cases = self.request.chosen(self.cases)
        problems = set(list(dict.fromkeys(case.problem for case in cases))[self.request.shard_slice()])
        return [case for case in cases if case.problem in problems]

    def is_suite_case(self, case: object) -> bool:
        """Returns whether this very object is one of the suite's. An equal case that a test has made is not."""
        return id(case) in self._case_objects

    def run_plan(self, done: Collection[CheckKey] = ()) -> Generator[Result, None, None]:
        run = self._run_until_deadline if self.plan.time_limit else self.run_on
        return run_checks([check for check in self.plan.checks if check.key not in done], self.workers(), run)

    def _run_until_deadline(self, worker: Worker, checks: Sequence[Check]) -> Iterator[Result]:
        """Starts no case after the deadline. A started case finishes all its checks, so that its guards are judged."""
        for _, of_one_case in itertools.groupby(checks, key=lambda check: check.case):
            if self.plan.time_limit and self.plan.time_limit.stop_if_past_deadline():
                return
            yield from self.run_on(worker, list(of_one_case))

    def run_check(self, check: Check) -> Result:
        return next(self.run_on(self.workers()[0], [check]))

    def run_fitted(self, check: Check) -> list[Result]:
        """Runs a test's check. For a case of a fitted suite, the cases that are fitted to the backend run too."""
        worker, backend, results = self.workers()[0], check.backend, [self.run_check(check)]
        if self.request.fitted_suite and self.is_suite_case(check.case):
            cases = worker.stand_ins(backend, check.case, self.request.fitted_suite)
            if results[0].status == "unsupported" and backend.name not in self._fitted:
                self._fitted.add(backend.name)
                cases += no_longer_supported(worker, backend, check.key.guard, self.plan.judge.baseline, self.cases)
            results += [self.run_check(replace(check, case=case)) for case in cases if case != check.case]
        return results

    def run_on(self, worker: Worker, checks: Sequence[Check]) -> Iterator[Result]:
        """Runs the checks, and completes each result with what only the parent knows."""
        plan, request = self.plan, self.request
        unguarded: dict[CheckKey, Result] = {}
        for check, (result, history) in zip(checks, worker.run_all(checks), strict=True):
            is_users_kernel = origin_of(result.backend).is_users_code and check.case.problem.is_dense
            if is_users_kernel and result.status in ("fail", "error", "crash"):
                mark_torchs_findings(worker, check, result)
            mark_known(result, plan.known_issues)
            if result.status in FAILURES and not result.known:
                self._confirm(worker, check, result, history)
                mark_known(result, plan.known_issues)
            if is_users_kernel and not check.guard and result.status in EXECUTED:
                is_new_failure = result.is_wrong and plan.judge.check(result).fails_the_job
                result.declaration = self._mix_ups.suggest(worker, check, is_new_failure)
            if result.files:
                result.files = {file: self._checksum(Path(file)) for file in result.files}
            if result.status in ("crash", "timeout") and check.guard and origin_of(check.guard.name).is_users_code:
                # The process could not tell whether the guard had acted, but a run on MATH can.
                result.idle = worker.run(replace(check, backend=Target("math"))).idle
            if check.model or (request.capture and (request.case_ids or check.case in request.modules)):
                result.captured = "extra" if check.is_extra else "asked"
            if result.is_wrong or (result.status != "pass" and plan.judge.check(result).fails_the_job):
                result.rerun, result.modules = plan.header.command(result), tuple(request.modules.get(check.case, ()))
            result.newly_accepted = plan.is_newly_accepted(result, unguarded.get(check.key.unguarded()))
            if not check.guard and result.status in ("fail", "error") and request.only_diagnoses(result.backend):
                result.fixed_by = self._guards_that_fix(worker, check, result)
            if not check.guard:
                unguarded[check.key] = result
            off = unguarded.get(check.key.unguarded(), result)
            # A guard's cost needs an answer with the guard and one without it.
            if (
                check.measures_guard_cost
                and {off.status, result.status} <= {"pass", "fail"}
                and not is_idle(off, result)
            ):
                result.cost = worker.measure_cost(check, timed=request.is_from_a_program(check.case))
            yield result

    def _guards_that_fix(self, worker: Worker, check: Check, failure: Result) -> tuple[str, ...]:
        """A failure that comes and goes would only seem to be fixed, and an expected one needs no diagnosis."""
        if not is_reproducible(failure) or any(finding.kind in UNREPEATABLE for finding in failure.findings):
            return ()
        if not self.plan.judge.check(failure).fails_the_job:
            return ()
        guards = [name for name, cases in self.plan.probe.guarded_cases.items() if check.case.id in cases]
        trials = [replace(check, guard=Target(name)) for name in guards if not only_avoids_kernels(name)]
        return tuple(result.guard or "" for result, _ in worker.run_all(trials) if result.status == "pass")

    def _confirm(self, worker: Worker, check: Check, failure: Result, history: Sequence[Case]) -> None:
        if any(finding.kind in UNREPEATABLE for finding in failure.findings):
            return
        is_routine = failure.status != "crash" and not (check.case.after or failure.failed_outside_kernel)
        if is_routine and self._confirmed[failure.backend] >= _MAX_CONFIRMED:
            return
        if confirm(worker, check, failure, history):
            self._confirmed[failure.backend] += 1


def mark_torchs_findings(worker: Worker, check: Check, failure: Result) -> None:
    """If a user's function calls torch's SDPA, marks the findings that the same kernel has without that function."""
    if kernel := worker.torch_kernel_behind(check):
        torchs = worker.run(replace(check, backend=Target(kernel)))
        for finding in failure.findings:
            # Wrong numbers in place of torch's NaN are the function's own doing.
            if covers_finding(torchs, finding) and any(each.kind == finding.kind for each in torchs.findings):
                finding.torch_kernel = kernel


def confirm(worker: Worker, check: Check, failure: Result, history: Sequence[Case]) -> bool:
    """Returns whether the failure repeats alone in a fresh process. If not, adds findings that say when it occurs.

    `history` is what the process had run before the check.
    """
    case, symptoms = check.case, {symptom(finding) for finding in failure.findings if not finding.known}

    def rerun(after: Case | None) -> list[Finding]:
        worker.restart()
        return worker.run(replace(check, case=replace(case, after=after))).findings

    def repeats(findings: list[Finding]) -> bool:
        return bool(findings) and symptoms <= set(map(symptom, findings))

    if repeats(alone := rerun(None)):
        return True
    how = "fails in another way" if alone else "passes"
    for suspect in _suspected_calls(case, history):
        if repeats(rerun(suspect)):
            failure.reproducer = replace(case, after=suspect).id
            failure.findings.append(Finding("earlier_call", f"it {how} alone, and fails after {suspect.id}"))
            break
    else:
        message = f"it {how} alone in a fresh process: it is flaky, or depends on several earlier calls"
        failure.findings.append(Finding("not_reproduced", message))
    # Both ways of failing are kept, so that a baseline or known issue that accepts one does not hide the other.
    seen = set(map(symptom, failure.findings))
    failure.findings += [finding for finding in alone if symptom(finding) not in seen]
    worker.restart()  # Otherwise what the earlier call left behind would fail the next checks too.
    return False


def _suspected_calls(case: Case, history: Sequence[Case]) -> list[Case]:
    """Returns earlier calls to try: the case's own, the first and last of equal shape, and the very last."""
    if case.problem.function:  # A user's model has its process to itself.
        return []
    calls = [replace(call, after=None) for earlier in history for call in earlier.calls()]
    alike = [call for call in calls if all(call.problem.shape(name) == case.problem.shape(name) for name in "qkv")]
    suspects = (case.after, *alike[:1], *alike[-1:], *calls[-1:])
    return list(dict.fromkeys(suspect for suspect in suspects if suspect))


def run_checks(
    checks: Sequence[Check], workers: Sequence[Worker], run: Callable[[Worker, list[Check]], Iterable[Result]]
) -> Generator[Result, None, None]:
    """Yields what `run` gives for each problem. Checks that need much memory, or ran out of it, run last and alone."""
    by_key = {check.key: check for check in checks}
    alone = [check for check in checks if check.case.problem.needs_much_memory]
    groups = by_problem([check for check in checks if not check.case.problem.needs_much_memory])
    with closing(map_over_workers(iter(groups), workers, run)) as results:
        for result in results:
            if result.status == "out_of_memory" and len(workers) > 1:
                alone.append(by_key[result.key])
            else:
                yield result
    if alone:
        for worker in workers:
            worker.restart()
        yield from map_over_workers(iter([alone]), workers, run)  # As a single job, they run on one worker at a time.


def map_over_workers(
    pending: Iterator[Job], workers: Sequence[Worker], work: Callable[[Worker, Job], Iterable[Output]]
) -> Generator[Output, None, None]:
    """Gives each worker the next job when it is free, and yields their answers as they arrive.

    A worker that cannot open its device drops out and leaves its job to the others. Only the last one's failure counts.
    If the caller stops early, the workers can only be closed.
    """
    remaining = list(workers)
    left_over: list[tuple[Job, int]] = []  # Each unfinished job is paired with the number of answers that it has given.
    arrivals: queue.SimpleQueue[Output | Future[None]] = queue.SimpleQueue()  # A thread's future marks its end.

    def drive(worker: Worker, jobs: Iterator[tuple[Job, int]], alone: bool) -> None:
        for job, given in jobs:
            try:
                for output in itertools.islice(work(worker, job), given, None):
                    given += 1
                    arrivals.put(output)
            except DeviceBusy:
                if alone:
                    raise
                print("a worker cannot open the device, which is held or full; going on with fewer", file=sys.stderr)
                worker.restart()
                remaining.remove(worker)
                left_over.append((job, given))
                return

    jobs: Iterator[tuple[Job, int]] = zip(pending, itertools.repeat(0))  # Threads can share a zip, but no generator.
    while True:
        active = remaining.copy() or workers[:1]
        with ThreadPoolExecutor(len(active)) as threads:
            try:
                for worker in active:
                    threads.submit(drive, worker, jobs, len(active) == 1).add_done_callback(arrivals.put)
                for _ in active:
                    while not isinstance(arrival := arrivals.get(), Future):
                        yield arrival
                    arrival.result()  # This raises what the thread raised.
            except BaseException:
                for worker in workers:
                    worker.interrupt()
                raise
        if not left_over:
            return
        jobs = itertools.chain(left_over.copy(), jobs)
        left_over.clear()
