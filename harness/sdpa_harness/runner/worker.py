"""Drives one worker process from the parent, and turns its crash or hang into the result of a check."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec, cast

import msgspec

from sdpa_cases import Case, captured
from sdpa_cases.generate.factors import SupportedValues
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import HarnessError, HarnessFault, UsageError
from sdpa_harness.results import records
from sdpa_harness.results.records import FAILURES, Cost, Finding, Kind, Result
from sdpa_harness.runner.channel import Reply
from sdpa_harness.runner.process import Lost, WorkerProcess
from sdpa_harness.targets import Target

if TYPE_CHECKING:
    from sdpa_harness.checks.calls import Setup

More = ParamSpec("More")

_BATCH_CHECKS = 32
# After these findings the process is restarted. A failed graph capture can leave torch's generator in capture mode.
_NEED_A_RESTART: tuple[Kind, ...] = ("not_capturable", "process_state", "outside_kernel")
_RESULTS = msgspec.json.Decoder(Result)


class Settings(NamedTuple):
    device: str | None
    slot: int  # Workers take a machine's devices in turn, by this number.
    threads: int
    captures: list[Path]
    repeat: int


class BackendFacts(NamedTuple):
    """What the parent needs to know about a backend to plan a run. The parent cannot import the backend itself."""

    description: str
    why_unavailable: str | None
    suites: tuple[str, ...]
    is_packed: bool
    chooses_a_kernel: bool
    supports_every_call: bool
    conventions: str  # The backend departs from torch's conventions in these ways.
    features: list[str]  # The backend's signature has keywords for these features.
    added_cases: list[Case]  # For cases that the backend does not support, these are the nearest that it does.
    declined: frozenset[str]  # The backend declares that it does not support the cases with these ids.
    supported_values: SupportedValues  # Pairwise coverage counts only these values of each axis.


class Probe(NamedTuple):
    """What a worker has found out about its machine, the backends and the guards (workarounds)."""

    environment: records.Environment
    backends: dict[str, BackendFacts]
    built_in_backends: list[str]
    guarded_cases: dict[str, frozenset[str]]  # Each guard runs on the cases with these ids.
    reference: dict[str, records.ReferenceFingerprint]
    devices: int
    code: records.Code

    @property
    def unavailable(self) -> dict[str, str]:
        return {name: facts.why_unavailable for name, facts in self.backends.items() if facts.why_unavailable}


class Worker(WorkerProcess):
    def __init__(self, device: str | None, threads: int, timeout: float, slot: int = 0, repeat: int = 0) -> None:
        super().__init__(timeout)
        self._device, self._slot, self._repeat, self.threads = device, slot, repeat, threads
        self.history: list[Case] = []  # The current process has run these cases.
        self._owner: object = None  # The process serves only checks with this `_owner_of`.

    def _call(self, function: str, *args: object) -> Any:
        """Calls this function of `runner.handler` in the worker process, and passes on its HarnessError."""
        settings = Settings(self._device, self._slot, self.threads, list(captured.opened), self._repeat)
        reply = self.ask((function, settings, *args))
        if isinstance(reply, HarnessError):
            raise reply
        return reply

    def restart(self) -> int:
        self.history, self._owner = [], None
        return super().restart()

    def _reserve_for(self, owner: object) -> None:
        if owner != self._owner:
            self.restart()
        self._owner = owner

    def _release(self, check: Check) -> None:
        if check.patch:  # A patch may be global and impossible to undo.
            self.restart()

    def probe(
        self,
        backends: Sequence[Target] = (),
        *,
        of_suite: str | None = None,
        guards: Sequence[Target] | None = (),
        cases: Sequence[Case] = (),
        fitted_suite: str | None = None,
        callables: Mapping[str, Target] | None = None,
    ) -> Probe:
        """Loads `backends` and the default backends of the suite `of_suite`. `guards=None` means all built-in guards.

        With `fitted_suite`, the cases are those of that suite, and are adapted to what each of `backends` supports.
        """
        has_models = any(case.problem.function for case in cases) or any(guard.is_patch for guard in guards or ())
        self._reserve_for(object() if has_models else None)  # No check may follow in a process that has loaded those.
        try:
            return cast(Probe, self._call("probe", backends, of_suite, guards, cases, fitted_suite, callables or {}))
        except Lost as lost:
            what = "models, patches and backends" if has_models else "backends and guards"
            raise UsageError(f"while loading the {what}, the process {lost}\n{self.log_tail()}") from None

    def nearest(self, backend: Target, cases: Sequence[Case]) -> list[Case | None]:
        """Returns, for each case, the nearest one that the backend supports."""
        return list(self._call("nearest_cases", backend, cases))

    def stand_ins(self, backend: Target, case: Case, suite: str) -> list[Case]:
        """Returns the cases that the backend gets for this case of a fitted suite."""
        return list(self._call("stand_ins_for", backend, case, suite))

    def run(self, check: Check) -> Result:
        return next(self.run_all([check]))[0]

    def run_all(self, checks: Sequence[Check]) -> Iterator[tuple[Result, list[Case]]]:
        """Yields each check's result and, for a failure, the cases that its process had run before."""
        pending = deque(checks)
        while pending:  # Messages are costly, so checks go in batches. A failure ends its batch, to allow a rerun.
            self._reserve_for(_owner_of(pending[0]))
            batch = itertools.takewhile(lambda each: not (each.model or each.patch), pending)
            history = self.history  # A restart replaces `self.history`, so the old list is kept here.
            try:
                last: Result | Lost = self._call(
                    "run_batch", list(itertools.islice(batch, _BATCH_CHECKS)) or [pending[0]]
                )
            except Lost as lost:
                last = lost
            for reply in [*_RESULTS.decode_lines(self.early_replies()), last]:
                check = pending.popleft()
                result = self._crash_or_timeout(check, reply, fresh=not history) if isinstance(reply, Lost) else reply
                before = []
                if result.status in FAILURES:
                    before, result.log = history.copy(), self.log_tail() or None
                if result.status != "unsupported" and history[-1:] != [check.case]:
                    history.append(check.case)
                is_corrupted = any(finding.kind in _NEED_A_RESTART for finding in result.findings)
                if is_corrupted or result.status in ("crash", "out_of_memory"):
                    self.restart()
                self._release(check)
                yield result, before

    def _crash_or_timeout(self, check: Check, lost: Lost, *, fresh: bool) -> Result:
        activity = self._clock.read()
        if not activity.made_a_call and (fresh or lost.hung):
            raise HarnessFault(f"before {check.id} could start, the process {lost}\n{self.log_tail()}") from None
        status: Literal["timeout", "crash"] = "timeout" if lost.hung else "crash"
        what, is_in_call = f"the process {lost}", activity.timeouts > 0
        finding = Finding(status, what, signal=lost.signal) if is_in_call else records.outside_kernel_finding(what)
        finding.frames = tuple(self.dumped_frames())
        return check.result(status=status, findings=[finding])

    def call_in_worker(
        self,
        check: Check,
        function: Callable[Concatenate["Setup", More], Reply],
        *args: More.args,
        **kwargs: More.kwargs,
    ) -> Reply | None:
        """Returns what the function returns in the worker, or None if the process died or hung."""
        self._reserve_for(_owner_of(check))
        try:
            value, is_corrupted = self._call("run_task", check, function, args, kwargs)
        except Lost:
            return None
        finally:
            self._release(check)
        if is_corrupted:
            self.restart()
        return cast(Reply, value)

    def measure_cost(self, check: Check, *, timed: bool = False) -> Cost | None:
        return self.call_in_worker(check, _measure_cost, timed)

    def torch_kernel_behind(self, check: Check) -> str | None:
        return self.call_in_worker(check, _torch_kernel_behind)


def _torch_kernel_behind(setup: "Setup") -> str | None:
    from sdpa_harness.checks.calls import torch_kernel_behind  # It imports torch, which the parent must not.

    return torch_kernel_behind(setup)


def _owner_of(check: Check) -> object:
    """A user's model may change its process as it likes, so it gets one of its own for each backend."""
    return (check.model, check.backend) if check.model else None


def _measure_cost(setup: "Setup", timed: bool) -> Cost | None:
    from sdpa_harness.checks.cost import measure_cost  # It imports torch, which the parent must not.

    return measure_cost(setup, timed=timed)
