"""Baselines: how a platform behaved, and what has changed since."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from sdpa_harness.errors import UsageError
from sdpa_harness.results.causes import cause
from sdpa_harness.results.change import REGRESSIONS, Change
from sdpa_harness.results.files import json_line, read_header, read_jsonl, write_atomically
from sdpa_harness.results.records import (
    BASELINE_SCHEMA,
    EXECUTED,
    FAILURES,
    CheckKey,
    Environment,
    Finding,
    ReferenceFingerprint,
    Result,
    Run,
    RunHeader,
    Status,
    family_of,
)
from sdpa_harness.results.run_file import RESULTS_FILE, read_run

DEFAULT_FOLDER = Path("baselines")

_GROSS_KINDS = frozenset({"nonfinite", "type", "shape", "dtype", "device", "input_changed", "out_of_bounds_write"})
_GROWTH = 10
_HUGE_RATIO = 1000
# Accuracy has drifted when the share of the budget used moves by both. Gradients summed in another order stay below.
_DRIFT_FACTOR = 2
_DRIFT_STEP = 0.1
_WOBBLE = 0.2


class BaselineHeader(Struct, kw_only=True):
    schema: int = BASELINE_SCHEMA
    format: Literal["baseline"] = "baseline"
    harness: str
    environment: Environment
    checks: int | None = None
    reference: dict[str, ReferenceFingerprint] = {}


class Entry(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a baseline keeps of one result."""

    backend: str
    guard: str | None = None
    status: Status
    kernel: str | None = None
    ratio: float | None = None
    fp: int | None = None  # the fingerprint, under a short name since most lines hold several
    padding_rows: str | None = None
    known: str | None = None
    wrong: tuple[str, ...] = ()  # the tensors that its findings name
    kinds: tuple[str, ...] = ()  # of its findings
    errors: tuple[str, ...] = ()  # what it raised, in the words that do not depend on the case

    @classmethod
    def of(cls, result: Result) -> "Entry":
        return cls(
            backend=result.backend,
            guard=result.guard,
            status=result.status,
            kernel=result.kernel,
            ratio=None if result.ratio is None else float(f"{result.ratio:.2g}"),
            fp=result.fingerprint,
            padding_rows=result.padding_rows,
            known=result.known,
            wrong=tuple(sorted({each.tensor for each in result.findings if each.tensor})) if result.findings else (),
            kinds=tuple(sorted({each.kind for each in result.findings})) if result.findings else (),
            errors=_errors(result) if result.findings else (),
        )

    def result(self, case: str) -> Result:
        """As much of the result as it keeps."""
        tensors: list[str | None] = [*self.wrong]
        findings = [
            Finding(kind, f"{kind} in {tensor}" if tensor else kind, tensor, known=self.known)
            for kind in self.kinds
            if not (kind == "exception" and self.errors)
            for tensor in tensors or [None]
        ]
        findings += [Finding("exception", error, known=self.known) for error in self.errors]
        return Result(
            case=case,
            backend=self.backend,
            guard=self.guard,
            status=self.status,
            findings=findings,
            known=self.known,
            kernel=self.kernel,
            ratio=self.ratio,
            fingerprint=self.fp,
            padding_rows=self.padding_rows,
        )

    def is_worse_than(self, old: "Entry") -> bool:
        """For two failures. Subtle kinds and huge errors vary from run to run, so they do not count."""
        if self.status != old.status:
            return FAILURES.index(self.status) > FAILURES.index(old.status)
        spread = not set(self.wrong) <= set(old.wrong)
        grosser = bool(_GROSS_KINDS.intersection(self.kinds).difference(old.kinds))
        grew = bool(old.ratio and self.ratio and old.ratio < _HUGE_RATIO and self.ratio > _GROWTH * max(old.ratio, 1))
        other_error = bool(old.errors) and not set(self.errors) <= set(old.errors)
        return spread or grosser or grew or other_error


def _errors(result: Result) -> tuple[str, ...]:
    """Crashes are left out, since one memory fault ends in either of several signals."""
    return tuple(sorted({words for each in result.findings if each.kind == "exception" and (words := cause(each))}))


class _StoredEntry(Entry, kw_only=True, omit_defaults=True):
    also: list[str] = []  # further guards with the same result; since schema 2


class _CaseLine(Struct):
    case: str
    checks: list[_StoredEntry]

    @classmethod
    def of(cls, case: str, entries: Iterable[Entry]) -> "_CaseLine":
        """From entries in order, so that an unguarded one comes before its likes."""
        stored: dict[bytes, _StoredEntry] = {}
        for entry in entries:
            first = stored.setdefault(json_line(replace(entry, guard=None)), _StoredEntry(**asdict(entry)))
            first.also += [entry.guard] if entry.guard and entry.guard != first.guard else []
        return cls(case, list(stored.values()))

    def keys(self) -> list[CheckKey]:
        return [CheckKey(self.case, each.backend, guard) for each in self.checks for guard in (each.guard, *each.also)]

    def entries(self) -> Iterator[Entry]:
        for each in self.checks:
            entry = Entry(**{name: getattr(each, name) for name in Entry.__struct_fields__})
            yield from (replace(entry, guard=guard) for guard in (each.guard, *each.also))


@dataclass
class Baseline:
    path: Path
    header: BaselineHeader
    entries: dict[CheckKey, Entry]
    complete: bool = True  # a run that serves as one may not be

    def change(self, result: Result) -> Change | None:
        """Of its status, or of the way in which it fails."""
        old, new = self.entries.get(result.key), Entry.of(result)
        if old is None:
            # A guard that the baseline never ran is not to blame for a failure that it accepted without one.
            bare = self.entries.get(result.key.unguarded())
            inherited = bare and bare.status in FAILURES and new.status in FAILURES and not new.is_worse_than(bare)
            return None if inherited else Change.ADDED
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

    def side_changes(self, result: Result) -> Iterator[Change]:
        """What else differs, where both were executed."""
        old, new = self.entries.get(result.key), Entry.of(result)
        if old is None:
            return
        if old.kernel and new.kernel and old.kernel != new.kernel:
            yield Change.KERNEL
        elif old.status == new.status == "pass" and old.padding_rows == new.padding_rows:
            low, high = sorted((old.ratio or 0, new.ratio or 0))
            if None not in (old.ratio, new.ratio) and high > max(_DRIFT_FACTOR * low, low + _DRIFT_STEP):
                yield Change.LESS_ACCURATE if high == new.ratio else Change.MORE_ACCURATE
            elif None not in (old.fp, new.fp) and old.fp != new.fp:
                yield Change.OUTPUT

    def as_run(self) -> Run:
        header = RunHeader(
            harness=self.header.harness,
            environment=self.header.environment,
            reference=self.header.reference,
            suite=None,
            complete=self.complete,
        )
        return Run(header, [entry.result(key.case) for key, entry in self.entries.items()])

    def regressed(self, result: Result) -> bool:
        old = None if result.status == "pass" else self.entries.get(result.key)
        return old is not None and old.status in EXECUTED and self.change(result) in REGRESSIONS

    def accounts_for(self, result: Result) -> bool:
        return result.status in FAILURES and self.change(result) is None

    def passing_backends(self) -> set[str]:
        return {entry.backend for entry in self.entries.values() if entry.status == "pass"}

    def accept(self, run: Run) -> None:
        """Take in a run's results and save. Checks that the run did not include stay as they were."""
        ours, theirs = self.header.environment.platform, run.header.environment.platform
        if run.header.environment.is_stand_in:
            raise UsageError(f"{theirs} is an emulated device, so its run cannot become a baseline")
        if ours not in (theirs, family_of(theirs)):
            raise UsageError(f"{self.path} is the baseline of {ours}, and the run comes from {theirs}")
        for result in run.results:
            # A figure that wobbles from run to run keeps its stored value, so that the diff shows only changes.
            old, new = self.entries.get(result.key), Entry.of(result)
            steady = (
                old
                and old.ratio is not None
                and new.ratio is not None
                and math.isclose(old.ratio, new.ratio, rel_tol=_WOBBLE)
            )
            self.entries[result.key] = replace(new, ratio=old.ratio) if old and steady else new
        self.header = replace(_header_of(run), checks=len(self.entries))
        by_case = itertools.groupby(sorted(self.entries, key=CheckKey.order), key=lambda key: key.case)
        lines = (_CaseLine.of(case, map(self.entries.__getitem__, keys)) for case, keys in by_case)
        write_atomically(self.path, map(json_line, [self.header, *lines]))


def _header_of(run: Run) -> BaselineHeader:
    return BaselineHeader(
        harness=run.header.harness, environment=run.header.environment, reference=run.header.reference
    )


def _read(path: Path) -> Baseline:
    header, lines = read_jsonl(path, "baseline", BaselineHeader, _CaseLine, _CaseLine.keys)
    return Baseline(
        path, header, {key: entry for line in lines for key, entry in zip(line.keys(), line.entries(), strict=True)}
    )


def _is_run(path: Path) -> bool:
    return (path / RESULTS_FILE).exists() if path.is_dir() else read_header(path).format == "run"


def read_run_or_baseline(path: Path) -> Run:
    return read_run(path) if path.is_dir() or _is_run(path) else _read(path).as_run()


def find_baseline(given: str | None, platform: str) -> Baseline | None:
    """`given` is a baseline, a folder of them, a run, or "none". Without it, baselines/ is searched."""
    baseline = _find(given, platform) if given != "none" else None
    if baseline and baseline.header.environment.is_stand_in and baseline.header.environment.platform != platform:
        raise UsageError(f"{baseline.path} comes from an emulated device, so it is no baseline for {platform}")
    return baseline


def _find(given: str | None, platform: str) -> Baseline | None:
    path = Path(given) if given else DEFAULT_FOLDER
    if given and _is_run(path):
        run = read_run(path)
        entries = {result.key: Entry.of(result) for result in run.results}
        return Baseline(path, _header_of(run), entries, run.header.complete)
    if not given or path.is_dir():
        files = (path / f"{name}.jsonl" for name in (platform, family_of(platform)))
        return next((_read(file) for file in files if file.exists()), None)
    return _read(path)


def open_for_update(given: Path | None, run: Run) -> Baseline:
    """The baseline that a run belongs in, empty if there is none yet. A path with no suffix is a folder."""
    path = given or DEFAULT_FOLDER
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= f"{run.header.environment.platform}.jsonl"
    return _read(path) if path.exists() else Baseline(path, _header_of(run), {})
