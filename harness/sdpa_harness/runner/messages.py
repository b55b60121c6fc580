"""Defines the requests that a run sends to its workers, and their replies. `runner.handler` answers them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from sdpa_cases import Case
from sdpa_cases.coverage.aims import Levels
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.results.records import Code, Cost, Environment, ReferenceFingerprint, Result
from sdpa_harness.workers.messages import Reply, Request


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
