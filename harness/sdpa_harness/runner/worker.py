"""Runs checks in a worker process, and turns the death or hang of that process into the check's result."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Concatenate, Literal, NamedTuple, ParamSpec

import msgspec

from sdpa_cases import Case, captured
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.errors import HarnessFault, UsageError
from sdpa_harness.results.records import FAILURES, Cost, Finding, Kind, Result, outside_a_kernel
from sdpa_harness.runner.messages import (
    Batch,
    FindNearest,
    MeasureCost,
    Settings,
    Survey,
    SurveyRequest,
    Task,
    TaskReply,
)
from sdpa_harness.workers.messages import Reply, Request
from sdpa_harness.workers.process import Lost, WorkerProcess

if TYPE_CHECKING:
    from sdpa_harness.checks.setup import Setup

More = ParamSpec("More")

_BATCH_CHECKS = 32
# These findings retire the process. A failed graph capture can leave torch's generator in capture mode.
_SPOILING: tuple[Kind, ...] = ("not_capturable", "process_state", "outside_kernel")
_RESULTS = msgspec.json.Decoder(Result)


class Ran(NamedTuple):
    check: Check
    result: Result
    history: list[Case]  # For a failure, this is what its process had run before.


class Worker(WorkerProcess):
    def __init__(self, device: str | None, threads: int, timeout: float, slot: int = 0, repeat: int = 0) -> None:
        super().__init__("sdpa_harness.runner.handler:answer", timeout)
        self._device, self._slot, self._repeat, self.threads = device, slot, repeat, threads
        self.history: list[Case] = []  # The current process has run these.

    @property
    def _settings(self) -> Settings:
        return Settings(self._device, self._slot, self.threads, list(captured.opened), self._repeat)

    def retire_process(self) -> int:
        self.history = []
        return super().retire_process()

    def survey(
        self,
        backends: Sequence[Target] = (),
        *,
        of_suite: str | None = None,
        guards: Sequence[Target] | None = (),
        cases: Sequence[Case] = (),
        fitted_suite: str | None = None,
    ) -> Survey:
        try:
            return self.ask(SurveyRequest(self._settings, backends, of_suite, guards, cases, fitted_suite))
        except Lost as lost:
            raise UsageError(f"while loading the backends and guards, the process {lost}\n{self.log_tail()}") from None

    def run(self, check: Check) -> Result:
        return next(self.run_all([check])).result

    def run_all(self, checks: Sequence[Check]) -> Iterator[Ran]:
        """Runs the checks in batches, as messages are costly. A failure ends a batch, so the caller can rerun it."""
        pending = deque(checks)
        while pending:
            history = self.history  # This list outlives the process.
            try:
                last: Result | Lost = self.ask(Batch(self._settings, list(itertools.islice(pending, _BATCH_CHECKS))))
            except Lost as lost:
                last = lost
            for ended in [*_RESULTS.decode_lines(self.spooled_lines()), last]:
                check = pending.popleft()
                result = self._loss(check, ended, fresh=not history) if isinstance(ended, Lost) else ended
                before = history.copy() if result.status in FAILURES else []
                if result.status != "unsupported" and history[-1:] != [check.case]:
                    history.append(check.case)
                yield Ran(check, self._concluded(result), before)

    def _loss(self, check: Check, lost: Lost, *, fresh: bool) -> Result:
        if not lost.made_a_call and (fresh or lost.hung):
            raise HarnessFault(f"before {check.id} could start, the process {lost}\n{self.log_tail()}") from None
        status: Literal["timeout", "crash"] = "timeout" if lost.hung else "crash"
        what = f"the process {lost}"
        finding = Finding(status, what, signal=lost.signal) if lost.in_call else outside_a_kernel(what)
        return check.result(status=status, findings=[finding])

    def _concluded(self, result: Result) -> Result:
        if result.status in FAILURES:
            result.log = self.log_tail() or None
        if result.status in ("crash", "out_of_memory") or any(each.kind in _SPOILING for each in result.findings):
            self.retire_process()
        return result

    def perform(
        self,
        check: Check,
        function: Callable[Concatenate["Setup", More], Reply],
        *args: More.args,
        **kwargs: More.kwargs,
    ) -> Reply | None:
        """Returns what the function gives in the worker, or None if the process was lost."""
        return self._answer_to(Task(self._settings, check, function, args, kwargs))

    def nearest(self, backend: Target, cases: Sequence[Case]) -> list[Case | None]:
        return self.ask(FindNearest(self._settings, backend, cases))

    def measure_cost(self, check: Check) -> Cost | None:
        return self._answer_to(MeasureCost(self._settings, check))

    def _answer_to(self, task: Request[TaskReply[Reply]]) -> Reply | None:
        try:
            reply = self.ask(task)
        except Lost:
            return None
        if reply.spoilt_the_process:
            self.retire_process()
        return reply.answer
