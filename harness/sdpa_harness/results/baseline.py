"""Baselines: how a platform behaved, and what has changed since."""

import enum
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import SCHEMA, json_line, read_jsonl, write_atomically
from sdpa_harness.results.records import EXECUTED, FAILURES, CheckKey, Environment, Result, Run, Status
from sdpa_harness.results.run_file import RESULTS_FILE, read_run

DEFAULT_FOLDER = Path("baselines")

_GROSS_KINDS = frozenset({"nonfinite", "type", "shape", "dtype", "device", "input_changed", "out_of_bounds_write"})
_GROWTH = 10
_HUGE_RATIO = 1000


class Change(enum.Enum):
    NEW_FAILURE = "new failure"
    WORSE = "worse failure"
    LOST_SUPPORT = "lost support"
    FIXED = "fixed"
    GAINED_SUPPORT = "gained support"
    OUT_OF_MEMORY = "now out of memory"
    PADDING_ROWS = "padding rows changed"
    ADDED = "not in the baseline"


class BaselineHeader(Struct, kw_only=True):
    schema: int = SCHEMA
    format: Literal["baseline"] = "baseline"
    harness: str
    environment: Environment


class Entry(Struct, kw_only=True, omit_defaults=True):
    """What a baseline keeps of one result."""

    backend: str
    guard: str | None = None
    status: Status
    kernel: str | None = None
    ratio: float | None = None
    padding_rows: str | None = None
    wrong: list[str] = []  # the tensors that its findings name
    kinds: list[str] = []  # of its findings

    @classmethod
    def of(cls, result: Result) -> "Entry":
        return cls(
            backend=result.backend,
            guard=result.guard,
            status=result.status,
            kernel=result.kernel,
            ratio=None if result.ratio is None else float(f"{result.ratio:.2g}"),
            padding_rows=result.padding_rows,
            wrong=sorted({finding.tensor for finding in result.findings if finding.tensor}),
            kinds=sorted({finding.kind for finding in result.findings}),
        )

    def is_worse_than(self, old: "Entry") -> bool:
        """For two failures. Subtle kinds and huge errors vary from run to run, so they do not count."""
        if self.status != old.status:
            return FAILURES.index(self.status) > FAILURES.index(old.status)
        spread = not set(self.wrong) <= set(old.wrong)
        grosser = bool(_GROSS_KINDS.intersection(self.kinds).difference(old.kinds))
        grew = bool(old.ratio and self.ratio and old.ratio < _HUGE_RATIO and self.ratio > _GROWTH * max(old.ratio, 1))
        return spread or grosser or grew


class _CaseLine(Struct):
    case: str
    checks: list[Entry]


@dataclass
class Baseline:
    path: Path
    header: BaselineHeader
    entries: dict[CheckKey, Entry]

    def change(self, result: Result) -> Change | None:
        old, new = self.entries.get(result.key), Entry.of(result)
        if old is None:
            return Change.ADDED
        if new.status in FAILURES:
            if old.status not in FAILURES:
                return Change.NEW_FAILURE
            explained = result.known and new.status == old.status  # garbage may differ from run to run
            return Change.WORSE if new.is_worse_than(old) and not explained else None
        if new.status == "unsupported":
            return Change.LOST_SUPPORT if old.status == "pass" else None
        if new.status == "out_of_memory":
            return Change.OUT_OF_MEMORY if old.status in EXECUTED else None
        if old.status in FAILURES:
            return Change.FIXED
        if old.status == "unsupported":
            return Change.GAINED_SUPPORT
        return Change.PADDING_ROWS if old.status == "pass" and old.padding_rows != new.padding_rows else None

    def regressed(self, result: Result) -> bool:
        old = self.entries.get(result.key)
        return old is not None and old.status in EXECUTED and self.change(result) in _REGRESSIONS

    def accounts_for(self, result: Result) -> bool:
        return result.status in FAILURES and self.change(result) is None

    def passing_backends(self) -> set[str]:
        return {entry.backend for entry in self.entries.values() if entry.status == "pass"}

    def accept(self, run: Run) -> None:
        """Take in a run's results and save. Checks that the run did not include stay as they were."""
        ours, theirs = self.header.environment.platform, run.header.environment.platform
        if ours != theirs:
            raise UsageError(f"{self.path} is the baseline of {ours}, and the run comes from {theirs}")
        self.header = _header_of(run)
        self.entries |= {result.key: Entry.of(result) for result in run.results}
        by_case = itertools.groupby(sorted(self.entries, key=CheckKey.order), key=lambda key: key.case)
        lines = (_CaseLine(case, [self.entries[key] for key in keys]) for case, keys in by_case)
        write_atomically(self.path, map(json_line, [self.header, *lines]))


_REGRESSIONS = (Change.NEW_FAILURE, Change.WORSE, Change.LOST_SUPPORT)


def _header_of(run: Run) -> BaselineHeader:
    return BaselineHeader(harness=run.header.harness, environment=run.header.environment)


def _read(path: Path) -> Baseline:
    header, lines = read_jsonl(path, "baseline", BaselineHeader, _CaseLine)
    entries = {CheckKey(line.case, entry.backend, entry.guard): entry for line in lines for entry in line.checks}
    return Baseline(path, header, entries)


def find_baseline(given: str | None, platform: str) -> Baseline | None:
    """`given` is a baseline, a folder of them, a run, or "none". Without it, baselines/ is searched."""
    if given == "none":
        return None
    path = Path(given) if given else DEFAULT_FOLDER
    if given and (path.name == RESULTS_FILE or (path / RESULTS_FILE).exists()):
        run = read_run(path)
        return Baseline(path, _header_of(run), {result.key: Entry.of(result) for result in run.results})
    if not given or path.is_dir():
        path /= f"{platform}.jsonl"
        if not path.exists():
            return None
    return _read(path)


def open_for_update(given: Path | None, run: Run) -> Baseline:
    """The baseline that a run belongs in, empty if there is none yet. A path with no suffix is a folder."""
    path = given or DEFAULT_FOLDER
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= f"{run.header.environment.platform}.jsonl"
    return _read(path) if path.exists() else Baseline(path, _header_of(run), {})
