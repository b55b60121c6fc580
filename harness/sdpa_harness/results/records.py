"""The records of a run, as they are stored."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from sdpa_harness.results.files import SCHEMA

Status = Literal["pass", "fail", "error", "crash", "timeout", "unsupported", "out_of_memory"]

# From bad to worse: a loud error, a silently wrong answer, a lost process.
FAILURES: tuple[Status, ...] = ("error", "fail", "timeout", "crash")
EXECUTED: tuple[Status, ...] = ("pass", *FAILURES)

FINDING_KINDS = (
    *("mismatch", "nonfinite", "bias", "noise", "lost_normalizer"),
    *("type", "shape", "dtype", "device", "wrong_kernel"),
    *("input_changed", "out_of_bounds_write", "output_overwritten", "stale_memory", "not_repeatable"),
    *("shared_state", "earlier_call"),
    *("hidden_keys", "nan_lost", "weights_sum", "dv_sum", "accepted_invalid"),
    *("dropout_rate", "dropout_scale", "dropout_correlated", "dropout_frozen", "dropout_backward"),
    *("exception", "crash", "timeout", "not_reproduced"),
)


class CheckKey(NamedTuple):
    case: str
    backend: str
    guard: str | None

    def order(self) -> tuple[str, str, str]:
        return (self.case, self.backend, self.guard or "")


class Finding(Struct, omit_defaults=True):
    """One thing that was wrong."""

    kind: str
    message: str
    tensor: str | None = None
    index: tuple[int, ...] | None = None
    found: float | str | None = None  # text for nan and inf, which JSON lacks
    expected: float | None = None
    ratio: float | None = None
    known: str | None = None


class Result(Struct, kw_only=True):
    case: str
    backend: str
    guard: str | None
    status: Status
    findings: list[Finding] = []
    known: str | None = None
    kernel: str | None = None
    ratio: float | None = None  # the largest error over budget; None where that is not a finite number
    padding_rows: str | None = None
    reason: str | None = None  # why it was not executed
    reproducer: str | None = None  # the id that includes the earlier call on which a failure depends
    rerun: str | None = None
    log: str | None = None  # the end of what a failing kernel printed, tracebacks included

    @property
    def key(self) -> CheckKey:
        return CheckKey(self.case, self.backend, self.guard)


class Environment(Struct, kw_only=True):
    platform: str
    device: str
    torch: str
    details: dict[str, str] = {}


class RunHeader(Struct, kw_only=True):
    schema: int = SCHEMA
    format: Literal["run"] = "run"
    harness: str
    environment: Environment
    suite: str | None  # None for cases given by id
    guards: list[str] = []
    unavailable: dict[str, str] = {}  # backend: reason
    conventions: dict[str, str] = {}  # backend: how it departs from torch's
    shard: str | None = None
    complete: bool = False


@dataclass
class Run:
    header: RunHeader
    results: list[Result]
