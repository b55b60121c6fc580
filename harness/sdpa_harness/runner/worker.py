"""Defines the requests that a run sends to its workers, and their replies. `runner.handler` answers them.

Runs checks in a worker process, and turns the death or hang of that process into the check's result.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, Generic, Literal, NamedTuple, ParamSpec

import msgspec

from sdpa_cases import Case, captured
from sdpa_cases.coverage.aims import Levels
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.errors import HarnessFault, UsageError
from sdpa_harness.results.records import (
    FAILURES,
    Code,
    Cost,
    Environment,
    Finding,
    Kind,
    ReferenceFingerprint,
    Result,
    outside_a_kernel,
)
from sdpa_harness.runner.channel import Reply, Request
from sdpa_harness.workers.process import Lost, WorkerProcess


@dataclass(frozen=True)
class Settings:
    device: str | None
    slot: int  # Workers take a machine's devices in turn, by this number.
    threads: int
    captures: list[Path]
    repeat: int


@dataclass(frozen=True)
class BackendFacts:
    """What planning needs to know of a backend, since it cannot import one."""

    description: str
    why_unavailable: str | None
    suites: tuple[str, ...]
    is_packed: bool
    chooses_a_kernel: bool
    takes_every_call: bool
    conventions: str  # It departs from torch's conventions in these ways.
    features: list[str]  # Its signature names the keywords of these.
    added_cases: list[Case]  # These are the nearest to the cases that it does not take.
    declined: frozenset[str]  # It declares that it does not take the cases with these ids.
    levels: Levels  # If those complete all pairs of what it takes, they are pairs of these.


@dataclass(frozen=True)
class Survey:
    environment: Environment
    backends: dict[str, BackendFacts]
    built_in_backends: list[str]
    guarded_cases: dict[str, frozenset[str]]  # Each guard runs on the cases with these ids.
    reference: dict[str, ReferenceFingerprint]
    devices: int
    code: Code

    @property
    def unavailable(self) -> dict[str, str]:
        return {name: facts.why_unavailable for name, facts in self.backends.items() if facts.why_unavailable}


@dataclass(frozen=True)
class SurveyRequest(Request[Survey]):
    settings: Settings
    backends: Sequence[Target]
    backends_of_suite: str | None  # The backends that run on this suite without being named are surveyed too.
    guards: Sequence[Target] | None  # None stands for every built-in guard.
    cases: Sequence[Case]
    fitted_suite: str | None = None  # The cases are those of this suite, and are fitted to each of `backends`.


@dataclass(frozen=True)
class FindNearest(Request[list[Case | None]]):
    """Asks, for each case, for the nearest one that the backend takes."""

    settings: Settings
    backend: Target
    cases: Sequence[Case]


@dataclass(frozen=True)
class Batch(Request[Result]):
    """Runs checks until one goes wrong or a moment has passed. The reply is the last result; the rest are spooled."""

    settings: Settings
    checks: Sequence[Check]


@dataclass(frozen=True)
class TaskReply(Generic[Reply]):
    answer: Reply | None
    spoilt_the_process: bool


@dataclass(frozen=True)
class Task(Request[TaskReply[Reply]]):
    """Calls a function with the check's `Setup` and further arguments."""

    settings: Settings
    check: Check
    function: Callable[..., Reply]
    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclass(frozen=True)
class MeasureCost(Request[TaskReply[Cost]]):
    """This task has its own request, since naming its function would import torch into every run's parent."""

    settings: Settings
    check: Check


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
