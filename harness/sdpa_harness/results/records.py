"""Defines the records of a run as they are stored: its header, a result for each check, and their findings.

A check runs one case (an attention call) on one backend, with or without a guard (a workaround that wraps SDPA).
A `ratio` is an error divided by its budget (the error that rounding can explain), so a ratio above 1 fails.
"""

import functools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from msgspec import UNSET, Struct, UnsetType

from sdpa_cases import Case
from sdpa_harness.errors import one_line, relative_path, users_frames

RUN_SCHEMA = 2
DEFAULT_TIMEOUT = 60.0
STAND_IN = "stand-in"  # The name of an emulated platform ends in this.
FLASH_VARIABLE = "SDPA_HARNESS_FLASH"  # It names another flash attention for torch to use, such as FA3.

Status = Literal["pass", "fail", "error", "crash", "timeout", "unsupported", "out_of_memory"]
Gates = dict[str, list[str | None]]  # For each model, tests have made these patches its gate. None is no patch.

# These go from bad to worse: an exception, a silently wrong answer, a hang, a crash.
FAILURES: tuple[Status, ...] = ("error", "fail", "timeout", "crash")
EXECUTED: tuple[Status, ...] = ("pass", *FAILURES)

GRADIENTS = ("dq", "dk", "dv", "dmask", "dsinks")
_Kind = Literal[
    "mismatch", "nonfinite", "bias", "noise", "lost_normalizer",
    "type", "shape", "dtype", "device", "wrong_kernel", "traced_shape",
    "input_changed", "out_of_bounds_write", "output_overwritten", "stale_memory", "not_repeatable",
    "shared_state", "earlier_call", "hidden_keys", "nan_lost", "weights_sum", "dv_sum", "accepted_invalid",
    "dropout_rate", "dropout_scale", "dropout_correlated", "dropout_frozen", "dropout_backward",
    "unused_nan", "left_over", "buffer_moved", "not_capturable", "changes_model",
    "second_backward", "autocast", "inference_mode", "not_deterministic", "not_batch_invariant",
    "exception", "crash", "timeout", "not_reproduced", "process_state", "outside_kernel",
]  # fmt: skip
if TYPE_CHECKING:
    Kind = _Kind
else:
    Kind = str  # A file may hold kinds that another tool or a later release has written.
FINDING_KINDS: tuple[Kind, ...] = get_args(_Kind)
# A kernel with only these findings gives the right numbers on every valid call with finite inputs.
LESS_SEVERE: dict[Kind, str] = {
    "nan_lost": "NaN in an input is lost",
    "unused_nan": "NaN in an unused slot is read",
    "accepted_invalid": "an invalid call is accepted",
    "not_capturable": "a graph cannot capture it",
    "traced_shape": "a traced shape is wrong",
}
UNREPEATABLE: tuple[Kind, ...] = ("stale_memory", "not_repeatable")


def round_for_storage(value: float | None, digits: int = 4) -> float | None:
    """Returns the value to so many digits, or None if it is not finite, since JSON has no infinity."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


@functools.cache
def case_of(case_id: str) -> Case:
    return Case.from_id(case_id)


class CheckKey(NamedTuple):
    case: str
    backend: str
    guard: str | None

    def unguarded(self) -> "CheckKey":
        return CheckKey(self.case, self.backend, None)

    def order(self) -> tuple[str, str, str]:
        return (self.case, self.backend, self.guard or "")


class Picture(Struct, frozen=True):
    """Where the wrong elements lie in a tensor's last two dims, in the item and head of its worst element."""

    cell: tuple[int, int]  # A character stands for this many rows and columns. Both are powers of two, as tiles are.
    # A band is (number of equal lines, the line). In a line: "." right, "+" partly wrong, "#" wrong, "!" not finite.
    bands: tuple[tuple[int, str], ...]


class Finding(Struct, omit_defaults=True):
    """One thing that was wrong."""

    kind: Kind
    message: str
    tensor: str | None = None
    index: tuple[int, ...] | None = None  # This is the worst element.
    found: float | str | None = None  # NaN and infinity are stored as text, since JSON lacks them.
    expected: float | None = None
    ratio: float | None = None
    count: int | None = None  # This many elements are over their budgets.
    known: str | None = None  # This known issue explains it.
    shape: tuple[int, ...] | None = None
    where: list[str] = []  # Each dim has a string, with a character per equal part: "#" if it has an error, else ".".
    first: tuple[int, ...] | None = None  # This is each dim's lowest index with a wrong element.
    # In a model, these fields name the layer, its call as a case id, and the kernel that ran. A finding in the
    # extra call without gradients, or in an earlier call, sets only `call` and `kernel`.
    module: str | None = None
    call: str | None = None
    kernel: str | None = None
    error: str | None = None  # This is the exception that was raised, with its type. The message ends in it.
    frames: tuple[str, ...] = ()  # The user's code raised, crashed or hung in these lines, the innermost last.
    signal: int | None = None  # This signal killed the process.
    nan_in: tuple[str, tuple[int, ...]] | None = None  # This element of an input held the NaN that was lost.
    in_inference: bool = False  # The call was made without gradients, under torch.no_grad().
    picture: Picture | None = None  # This maps the wrong elements in the last two dims.
    torch_kernel: str | None = None  # A user's function calls this kernel of torch's, which has the same finding.

    @classmethod
    def of_error(cls, kind: Kind, context: str, error: str) -> "Finding":
        return cls(kind, context + error, error=error)

    @classmethod
    def of_exception(cls, who: str, error: BaseException) -> "Finding":
        message, frames = one_line(error), tuple(users_frames(error))
        return cls("exception", f"the {who} raised {message}", error=message, frames=frames)


def outside_kernel_finding(what: str) -> Finding:
    why = "The fault is the harness's, unless a kernel had damaged the process before"
    return Finding("outside_kernel", f"outside a kernel's call, {what}. {why}")


class Layer(Struct, omit_defaults=True):
    """The SDPA calls of one module of a model."""

    name: str
    calls: int = 0
    ratio: float | None = 0.0  # This is the largest error / budget, or None if that is not finite.
    kernels: dict[str, str] = {}  # Each kernel that ran maps to the reasons why no faster one did.


class ModelRun(Struct, kw_only=True, omit_defaults=True):
    calls: int  # The backend executed this many calls.
    declined: int
    difference: float | None  # This is the distance from MATH's output over its largest element; None if not finite.
    layers: list[Layer] = []
    largest_scores: int = 0
    checksum: int | None = None  # This covers the weights and the inputs, which must be the same in every check.
    # On MATH, the model with the check's guard is equal to the one without it, differs by rounding, or is wrong.
    effect: Literal["equal", "rounding", "wrong"] | None = None
    why_coarse: str | None = None  # This is why the effect could not be judged in a higher precision too.
    # This run and the unguarded one on MATH are so far from the model in a higher precision, in what is `compared`.
    distance: float | None = None
    math_distance: float | None = None
    compared: str | None = None
    why_no_distance: str | None = None


class Cost(Struct, kw_only=True):
    """The time and memory that a guard adds to some calls."""

    calls: int
    seconds: float  # The calls take this long without the guard.
    added_seconds: float
    added_bytes: int  # This is the most that the guard adds to any one call's peak.
    added_range: tuple[float, float] | None = None  # These are the quartiles of repeated timings of the added seconds.

    @classmethod
    def total(cls, costs: Sequence["Cost"]) -> "Cost | None":
        if not costs:
            return None
        ranges = [cost.added_range for cost in costs if cost.added_range]
        total_range = (sum(low for low, _ in ranges), sum(high for _, high in ranges))
        return cls(
            calls=sum(cost.calls for cost in costs),
            seconds=sum(cost.seconds for cost in costs),
            added_seconds=sum(cost.added_seconds for cost in costs),
            added_bytes=max(cost.added_bytes for cost in costs),
            added_range=total_range if len(ranges) == len(costs) else None,
        )


class Result(Struct, kw_only=True, gc=False):
    case: str
    backend: str
    guard: str | None
    status: Status
    findings: list[Finding] = []
    known: str | None = None  # This is the id of a known issue. It is set only if every finding has one.
    kernel: str | None = None  # This kernel really ran.
    ratio: float | None = None  # This is the largest error / budget, or None if that is not finite.
    fingerprint: int | None = None  # This is a digest of a passing output. It changes when the rounding does.
    digest: int | None = None  # This covers all bits of a passing output, to tell whether a guard changes them.
    idle: bool = False  # The user's guard changed neither the calls nor their outputs.
    on_math: tuple[str, ...] | None = None  # These layers of a model fell back to MATH.
    padding_rows: str | None = None  # This is how the kernel treats rows whose mask is hugely negative throughout.
    same_bits: bool | None = None  # This answers the case's axis `same_bits`, if the backend took the further calls.
    reason: str | None = None  # This is why the check was not executed.
    reproducer: str | None = None  # This case id includes the earlier call on which a failure depends.
    rerun: str | None = None  # This command repeats a failure.
    fixed_by: tuple[str, ...] = ()  # A user's kernel failed, and passed with each of these built-in guards.
    declaration: str | None = None  # A user's kernel failed, and is right on plain calls if it declares this too.
    newly_accepted: bool = False  # The check would fail the job under the base branch's rules, and not under the run's.
    log: str | None = None  # This is the end of what a failing kernel printed, tracebacks included.
    modules: tuple[str, ...] = ()  # These modules made the captured call that fails.
    model: ModelRun | None = None  # This has a model's layers, its distances, and the effect of its patch.
    replay: str | None = None  # A call was replayed from a captured "graph", or by "eager" calls on the same buffers.
    cost: Cost | None = None  # The guard adds this time and memory. Only some checks measure it.
    # This is set for a user's model, and for a call captured from a program. It is "asked" if the backend is `default`
    # or one that the user named, with no guard or a named one. Checks that the harness added are "extra".
    captured: Literal["asked", "extra"] | None = None
    files: dict[str, int] | UnsetType = UNSET  # These files were first read in this check. They move to the header.

    @property
    def key(self) -> CheckKey:
        return tuple.__new__(CheckKey, (self.case, self.backend, self.guard))  # CheckKey's own constructor is slow.

    @property
    def is_wrong(self) -> bool:
        return self.status in FAILURES or bool(self.findings)

    @property
    def is_less_severe(self) -> bool:
        """Whether the check failed although its numbers are right."""
        return bool(self.findings) and all(finding.kind in LESS_SEVERE for finding in self.findings)

    @property
    def failed_outside_kernel(self) -> bool:
        """Whether the check broke off outside a kernel's call, and so says nothing about the kernel."""
        return bool(self.findings) and any(finding.kind == "outside_kernel" for finding in self.findings)


class Environment(Struct, kw_only=True):
    platform: str
    device: str
    torch: str
    torch_commit: str | None = None
    details: dict[str, str] = {}

    @property
    def title(self) -> str:
        return f"{self.platform}, torch {self.torch}"

    @property
    def facts(self) -> dict[str, str]:
        return {"platform": self.platform, "torch": self.torch, **self.details}

    @property
    def variables(self) -> list[str]:
        """The environment variables that were set and can change a kernel, as NAME=VALUE."""
        return [f"{name}={value}" for name, value in self.details.items() if name.isupper()]

    @property
    def is_stand_in(self) -> bool:
        return self.platform.endswith(f"-{STAND_IN}")


def family_of(platform: str) -> str:
    """Returns a family such as cuda or mps."""
    return platform.partition("-")[0]


class ReferenceFingerprint(Struct, array_like=True):
    """Two numbers that identify one fixed problem's inputs and answer. Neither depends on the platform."""

    inputs: int  # This is a checksum of the generated values.
    math: float  # This is a weighted sum of what torch's MATH backend gives in float64.


class Code(Struct, kw_only=True):
    """Checksums of the code that made a run."""

    harness: int
    source: int  # This covers the source files of the user's kernels and guards.
    binaries: int  # This covers their compiled libraries.
    files: dict[str, int] = {}  # The user's code read or loaded these files while the checks ran.


class IssueNote(Struct, omit_defaults=True):
    """What a run keeps of a known issue."""

    description: list[str]
    varies_with: Literal["platform", "run"] | None = None


class Reach(Struct, kw_only=True):
    """How far a run got before its time limit. A pair is two axis values that one backend has passed together."""

    minutes: float
    cases: int
    planned_cases: int
    pairs: int
    planned_pairs: int

    @property
    def limit(self) -> str:
        return f"--minutes {self.minutes:g}"

    def __str__(self) -> str:
        share = 100 * self.pairs // (self.planned_pairs or 1)
        return f"{self.cases:,} of {self.planned_cases:,} cases ({share}% of the suite's pairs of axis values)"


class RunHeader(Struct, kw_only=True):
    schema: int = RUN_SCHEMA
    format: Literal["run", "baseline"] = "run"
    harness: str
    environment: Environment  # This has the platform, the libraries' versions, and the switches that choose kernels.
    suite: str | None = None  # The suite is None for cases given by id.
    where: list[str] = []  # Only the cases that meet these conditions were run.
    label: str | None = None
    started: datetime | None = None
    commit: str | None = None  # This is the git HEAD of the working directory.
    job_url: str | None = None  # This is the page of the CI job that made the run.
    guards: list[str] = []
    patches: list[str] = []  # These of the guards act on a model.
    idle_guards: list[str] = []  # These built-in guards would alter no call of the run's cases, so they have no check.
    ships_with: Gates = {}  # For each model that a test passed, these patches are its gate.
    required: list[str] = []  # These backends had to execute a check.
    backends: list[str] = []  # The user named these backends. Each must execute a check, but not in every shard.
    gate: str | None = None  # Only the checks as they would ship with this guard decide the exit code.
    fail_on: list[str] = []
    baseline: str | None = None  # This is the option as it was typed.
    baseline_file: str | None = None  # The run was compared with this file. A copy is stored beside the run.
    base_changes: list[str] = []  # The run's rules differ from the base branch's in these ways.
    known_issues: list[str] = []  # This is the option as it was typed.
    issues: dict[str, IssueNote] = {}  # This describes each known issue that a finding names.
    timeout: float = DEFAULT_TIMEOUT
    unavailable: dict[str, str] = {}  # This maps a backend to the reason.
    conventions: dict[str, str] = {}  # This maps a backend to how its conventions differ from torch's.
    shard: str | None = None
    repeat: int = 0  # Each check made this many further calls, in search of races.
    takes: dict[str, dict[str, list[str]]] = {}  # For a backend that declares limits: each axis's supported values.
    unused_keywords: dict[str, list[str]] = {}  # Each backend accepts these keywords, which no case passed to it.
    complete: bool = False
    checks: int | None = None  # This many lines follow. It is set once the run has ended.
    unfinished: str | None = None  # This is why the run is not complete, if the reason is known.
    stopped_at_failures: bool = False  # --max-failures ended the run.
    reach: Reach | None = None  # This is set if the time limit ended the run, which is then not complete.
    code: Code | None = None  # These are checksums of the harness, and of the user's code and what it read.
    reference: dict[str, ReferenceFingerprint] = {}  # These are the fingerprints of some fixed problems.

    @property
    def name(self) -> str:
        time = f", {self.started:%Y-%m-%d %H:%M}" if self.started else ""
        return self.label or self.environment.title + time

    @property
    def selection(self) -> tuple[str | None, ...]:
        """Two runs with an equal selection were asked for the same cases."""
        return (self.suite, self.shard, *self.where)

    def options(self, result: Result) -> list[tuple[str, str]]:
        """Returns the options, other than the case, that repeat a check as this run made it."""
        guard = ("patch" if result.guard in self.patches else "guard", result.guard or "none")
        options = [("backend", result.backend), guard, ("device", self.environment.device)]
        if self.suite and result.captured and not case_of(result.case).problem.function:
            options.insert(0, ("suite", self.suite))
        if self.repeat:
            options.append(("repeat", str(self.repeat)))
        if self.timeout != DEFAULT_TIMEOUT:
            options.append(("timeout", f"{self.timeout:g}"))
        options += [("known-issues", file) for file in self.known_issues]
        return [(name, relative_path(value)) for name, value in options]

    def command(self, result: Result) -> str:
        """Returns the command that repeats a check, and judges it by the same rules."""
        function = case_of(result.case).problem.function
        options = [
            ("model", function) if function else ("case", result.reproducer or result.case),
            *self.options(result),
        ]
        if self.baseline:
            options.append(("baseline", relative_path(self.baseline)))
        if self.gate and self.gate == result.guard:
            options.append(("gate", self.gate))
        variables = [] if self.environment.device == "cpu" else self.environment.variables
        words = (word for name, value in options for word in (f"--{name}", value))
        return shlex.join([*variables, "sdpa-harness", "run", *words])


@dataclass
class Run:
    header: RunHeader
    results: list[Result]

    @property
    def why_unfinished(self) -> str:
        return f"the run did not finish: {self.header.unfinished or f'it ends after {len(self.results):,} checks'}"
