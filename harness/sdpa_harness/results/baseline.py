"""Finds, reads and updates baselines. A baseline holds the accepted results of one platform, a line for each case."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.results.failures import error_signature, faults
from sdpa_harness.results.files import json_line, locked, read_jsonl, write_atomically
from sdpa_harness.results.migrations import old_baseline_findings, upgrade_result, upgrade_run
from sdpa_harness.results.records import STAND_IN, CheckKey, Finding, Result, Run, RunHeader, Status, family_of
from sdpa_harness.results.runs import JOB_BASELINE, RESULTS_FILE, RUN_FORMAT, results_file

SCHEMA = 3
DEFAULT_FOLDER = Path("baselines")
_RATIO_TOLERANCE = 0.2  # A stored ratio (error / budget) is kept if it changes by less, so that diffs stay small.
# A Result and an _Entry both have these.
_SHARED_FIELDS = ("status", "kernel", "padding_rows", "known", "idle", "on_math", "same_bits")


class _Entry(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a baseline keeps of one result."""

    backend: str
    guard: str | None = None
    status: Status
    kernel: str | None = None
    ratio: float | None = None
    fp: int | None = None  # This is the fingerprint. Its name is short, since most lines hold several.
    padding_rows: str | None = None
    known: str | None = None
    idle: bool = False
    on_math: tuple[str, ...] | None = None
    same_bits: bool | None = None
    findings: list[Finding] = []
    also: list[str] = []  # These further guards (workarounds) had the same result.
    like: list[str] = []  # These further backends had the same result, with the same guards.
    # Earlier schemas had these four in place of `findings`.
    kinds: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    found: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()

    def backends_and_guards(self) -> Iterator[tuple[str, str | None]]:
        return itertools.product((self.backend, *self.like), (self.guard, *self.also))


def _round(ratio: float | None) -> float | None:
    return None if ratio is None else float(f"{ratio:.2g}")


class _CaseLine(Struct):
    case: str
    checks: list[_Entry]

    @classmethod
    def of(cls, case: str, results: Iterable[Result]) -> "_CaseLine":
        """Merges results that differ only in their guard or backend. They must be sorted, unguarded ones first."""
        entries: dict[bytes, _Entry] = {}
        for result in results:
            shared = {name: getattr(result, name) for name in _SHARED_FIELDS}
            entry = _Entry(**shared, backend=result.backend, ratio=_round(result.ratio), fp=result.fingerprint)
            for each in faults(result):
                kept = Finding(each.kind, error_signature(each), each.tensor, known=each.known, count=each.count)
                nonfinite = each.found if isinstance(each.found, str) else None
                entry.findings.append(replace(kept, ratio=_round(each.ratio), found=nonfinite, module=each.module))
            first = entries.setdefault(json_line(entry), replace(entry, guard=result.guard))
            if result.guard and result.guard != first.guard:
                first.also.append(result.guard)
        merged: dict[bytes, _Entry] = {}
        for entry in entries.values():
            first = merged.setdefault(json_line(replace(entry, backend="")), entry)
            if first is not entry:
                first.like = [*first.like, entry.backend]
        return cls(case, list(merged.values()))

    def keys(self) -> list[CheckKey]:
        return [CheckKey(self.case, *names) for each in self.checks for names in each.backends_and_guards()]

    def results(self) -> Iterator[Result]:
        for each in self.checks:
            shared = {name: getattr(each, name) for name in _SHARED_FIELDS}
            result = Result(
                case=self.case, backend=each.backend, guard=None, ratio=each.ratio, fingerprint=each.fp, **shared
            )
            result.findings = each.findings
            if result.is_wrong and not each.findings:
                result.findings = old_baseline_findings(each.kinds, each.wrong, each.found, each.errors)
                upgrade_result(result)
            yield from (replace(result, backend=backend, guard=guard) for backend, guard in each.backends_and_guards())


class Baseline:
    """A baseline's file, or an earlier run that serves as one."""

    def __init__(self, path: Path, run: Run) -> None:
        self.path, self.header = path, run.header
        self.results = {result.key: result for result in run.results}

    def accept(self, run: Run) -> None:
        """Adds a run's results and saves the file. Checks that the run did not include stay as they were."""
        ours, theirs = self.header.environment.platform, run.header.environment.platform
        if not run.header.complete:
            raise UsageError(f"{run.why_unfinished}, so it cannot become a baseline")
        if not any(result.status == "pass" or result.is_wrong for result in run.results):
            raise UsageError("the run executed no check, so it cannot become a baseline")
        if run.header.environment.is_stand_in:
            raise UsageError(f"{theirs} is an emulated device, so its run cannot become a baseline")
        if count := sum(result.failed_outside_kernel for result in run.results):
            raise UsageError(f"{count:,} checks of the run have no verdict, so it cannot become a baseline")
        if ours not in (theirs, family_of(theirs)):
            raise UsageError(f"{self.path} is the baseline of {ours}, and the run comes from {theirs}")
        for result in run.results:
            old, ratio = self.results.get(result.key), _round(result.ratio)
            if old and old.ratio and ratio and math.isclose(old.ratio, ratio, rel_tol=_RATIO_TOLERANCE):
                ratio = old.ratio
            self.results[result.key] = replace(result, ratio=ratio)
        header = {"schema": SCHEMA, "format": "baseline", "checks": len(self.results)}
        header |= {name: getattr(run.header, name) for name in ("harness", "environment", "reference")}
        ran = {result.backend for result in run.results}
        kept = {backend: words for backend, words in self.header.conventions.items() if backend not in ran}
        header["conventions"] = kept | run.header.conventions
        issues = self.header.issues | run.header.issues
        header["issues"] = {name: replace(note, description=[]) for name, note in issues.items() if note.varies_with}
        ordered = sorted(self.results.values(), key=lambda result: result.key.order())
        lines = (_CaseLine.of(*group) for group in itertools.groupby(ordered, key=lambda result: result.case))
        write_atomically(self.path, map(json_line, [header, *lines]))


def read_run_or_baseline(path: Path) -> Run:
    header, lines = read_jsonl(results_file(path), {**RUN_FORMAT, "baseline": (SCHEMA, _CaseLine, _CaseLine.keys)})
    if header.format == "run":
        return upgrade_run(Run(header, lines))
    return Run(replace(header, complete=True), [result for line in lines for result in line.results()])


def find_baseline(given: str | None, platform: str) -> Baseline | None:
    """Loads `given`: a baseline, a folder of them, a run, or "none". Without it, baselines/ is searched."""
    if given == "":
        raise UsageError("the baseline's path is empty; give one, or none")
    if given == "none":
        return None
    place = Path(given or DEFAULT_FOLDER)
    is_folder_of_baselines = not given or (place.is_dir() and not (place / RESULTS_FILE).exists())
    path = _nearest_file(place, platform) if is_folder_of_baselines else place
    if path is None:
        if given:
            raise UsageError(f"{given} holds neither a run nor a baseline for {platform}")
        return None
    baseline = Baseline(path, read_run_or_baseline(path))
    if baseline.header.environment.is_stand_in and baseline.header.environment.platform != platform:
        raise UsageError(f"{path} comes from an emulated device, so it is no baseline for {platform}")
    return baseline


def _nearest_file(folder: Path, platform: str) -> Path | None:
    """All CPUs run kernels of the same source, so they can share a baseline. Two models of GPU cannot."""
    family = family_of(platform)
    for file in (folder / f"{platform}.jsonl", folder / f"{family}.jsonl"):
        if file.exists():
            return file
    same_family = sorted(folder.glob(f"{family}-*.jsonl"))
    if not same_family or platform.endswith(STAND_IN):
        return None
    if family == "cpu":
        return max(same_family, key=lambda file: len(set(file.stem.split("-")) & set(platform.split("-"))))
    raise UsageError(
        f"{folder} has a baseline for {same_family[0].stem}, but none for {platform}, whose kernels differ."
        " Record one with `sdpa-harness baseline update --suite pr`, or give --baseline none"
    )


def baseline_of_job(run_path: Path, header: RunHeader) -> Baseline | None:
    """Returns the baseline that a stored run used. If it used none, baselines/ is searched, unless it gave "none"."""
    copy = results_file(run_path).with_name(JOB_BASELINE)
    if header.baseline_file and copy.exists():
        return Baseline(Path(header.baseline_file), read_run_or_baseline(copy))
    found = find_baseline(header.baseline, header.environment.platform)
    if header.baseline_file and not found:
        raise UsageError(f"{run_path} was judged against {header.baseline_file}, which is not here; give --baseline")
    return found


@contextlib.contextmanager
def open_for_update(given: Path | None, run: Run) -> Iterator[Baseline]:
    """Locks and opens the baseline that a run belongs in. A path with no suffix is a folder."""
    path = source = given or DEFAULT_FOLDER
    platform = run.header.environment.platform
    if path.is_dir() or not (path.suffix or path.exists()):  # A new file starts from the family's, e.g. cpu.jsonl.
        path, source = path / f"{platform}.jsonl", path / f"{family_of(platform)}.jsonl"
    with locked(path, wait=True):
        source = path if path.exists() else source
        old = read_run_or_baseline(source) if source.exists() else None
        if old and old.header.format == "run":
            raise UsageError(f"{path}: expected a baseline, found a run")
        yield Baseline(path, old or Run(run.header, []))
