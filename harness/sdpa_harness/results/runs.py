"""Reads and writes a run's results.jsonl, which has a header line and then a line for each check.

Guards a command's --out folder: no earlier run there may pass for the new one, and no one else's file may go.
"""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.results.failures import is_graver
from sdpa_harness.results.files import blaming, json_line, locked, read_jsonl, write_atomically
from sdpa_harness.results.migrations import upgrade_run
from sdpa_harness.results.records import EXECUTED, RUN_SCHEMA, CheckKey, Reach, Result, Run, RunHeader

RESULTS_FILE = "results.jsonl"
JOB_BASELINE = "job-baseline.jsonl"  # With this copy, a report on another machine says what the job said.
REPLACED = ".replaced"  # This subfolder holds the earlier run until a command's own run is on disk.
REPORT_FILES = {"markdown": "report.md", "html": "report.html", "junit": "junit.xml", "csv": "results.csv"}
RUN_FILES = (RESULTS_FILE, JOB_BASELINE, *REPORT_FILES.values())


def results_file(path: Path) -> Path:
    return path / RESULTS_FILE if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Reads a run from its folder or its results file."""
    return upgrade_run(Run(*read_jsonl(results_file(path), RUN_LINES)))


def _interned_key(result: Result) -> list[CheckKey]:
    """Returns the result's key. It also interns its names, which a million results share."""
    result.case, result.backend = sys.intern(result.case), sys.intern(result.backend)
    result.guard, result.kernel = result.guard and sys.intern(result.guard), result.kernel and sys.intern(result.kernel)
    return [result.key]


RUN_LINES = {"run": (RUN_SCHEMA, Result, _interned_key)}


class RunRecorder:
    """Collects a run. With a folder, each result is on disk as soon as it arrives."""

    def __init__(self, header: RunHeader, folder: Path | None, earlier: Iterable[Result] = ()) -> None:
        self.run = Run(replace(header, complete=False, unfinished=None, checks=None, reach=None), list(earlier))
        self._file = folder and folder / RESULTS_FILE
        self._write()
        if folder:
            for file in (*(folder / name for name in RUN_FILES[1:]), *(folder / REPLACED / name for name in RUN_FILES)):
                file.unlink(missing_ok=True)  # It belongs to the run that this one replaces.
            with contextlib.suppress(OSError):
                (folder / REPLACED).rmdir()

    def keep_copy(self, baseline: Path | None) -> None:
        if baseline and self._file:
            with blaming(baseline):
                shutil.copyfile(results_file(baseline), self._file.with_name(JOB_BASELINE))

    def add(self, result: Result) -> None:
        self.run.results.append(result)
        if self._file:
            with blaming(self._file), self._file.open("ab") as file:
                file.write(json_line(result))

    def finish(self, *, complete: bool, why_not: str | None = None, reach: Reach | None = None) -> Run:
        header, by_key = self.run.header, dict[CheckKey, Result]()
        for result in self.run.results:
            if header.code and result.files:
                header.code.files |= result.files
            result.files = UNSET
            by_key[result.key] = _joined(by_key[result.key], result) if result.key in by_key else result
        self.run.results = [by_key[key] for key in sorted(by_key, key=CheckKey.order)]
        header.complete, header.checks, header.reach = complete, len(by_key), reach
        header.unfinished = f"{reach.limit} ended it after {reach}" if reach else None if complete else why_not
        matched = {finding.known for result in self.run.results for finding in result.findings}
        header.issues = {name: note for name, note in header.issues.items() if name in matched}
        self._write()
        return self.run

    def _write(self) -> None:
        if self._file:
            write_atomically(self._file, map(json_line, [self.run.header, *self.run.results]))


def _joined(first: Result, second: Result) -> Result:
    """Two tests may make the same check, and neither's failure may be lost."""
    if not (first.is_wrong and second.is_wrong):
        return max(first, second, key=lambda result: (result.is_wrong, result.status in EXECUTED))
    findings = [*first.findings, *(each for each in second.findings if each not in first.findings)]
    return replace(second if is_graver(second, first) else first, findings=findings, known=second.known and first.known)


# Every file of ours with this name or suffix has this near its start.
_MARKS = {
    RESULTS_FILE: rb'\A.*"format": ?"run"',
    ".jsonl": rb'\A.*"format": ?"(run|baseline|capture)"',
    ".md": rb"\A\W*# (SDPA harness: |scaled_dot_product_attention on `)",
    ".html": rb"<title>SDPA harness: ",
    ".xml": rb'<testsuites name="sdpa-harness"',
    ".csv": rb"\A\W*platform,torch,case,backend,guard,status,",
    ".py": rb'\A"""Exits non-zero while the fault lives\.',
    ".toml": rb"\A# sdpa-harness fuzz found these",
}


def foreign_file(path: Path) -> UsageError:
    return UsageError(f"{path} was not written by sdpa-harness; move it, or choose another --out")


def require_ours(files: Iterable[Path]) -> None:
    for path in files:
        with blaming(path):
            if path.exists():
                with path.open("rb") as file:
                    head = file.read(4096).lstrip()
                if head and not re.search(_MARKS.get(path.name, _MARKS[path.suffix]), head):
                    raise foreign_file(path)


def clear(files: Iterable[Path]) -> None:
    """Deletes a command's earlier files, so that a failure cannot leave them to pass for new ones."""
    require_ours(files := list(files))
    for path in files:
        with blaming(path):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def claimed(folder: Path | None, inputs: Iterable[str | Path | None] = ()) -> Iterator[None]:
    """Locks the folder and sets its earlier run aside until the new one records. Enter it before anything can fail."""
    if folder is None:
        yield
        return
    for given in filter(None, inputs):
        if results_file(Path(given)).resolve() in [(folder / name).resolve() for name in RUN_FILES]:
            raise UsageError(f"{given} is read by this command, and --out would overwrite it; choose another folder")
    with locked(folder / RESULTS_FILE):
        require_ours(folder / name for name in RUN_FILES)
        _move(folder, folder / REPLACED)
        yield


def put_back(folder: Path) -> None:
    """Restores the earlier run that `claimed` set aside."""
    _move(folder / REPLACED, folder)
    with contextlib.suppress(OSError):
        (folder / REPLACED).rmdir()


def _move(source: Path, target: Path) -> None:
    with blaming(source):
        for name in RUN_FILES:
            if (source / name).exists():
                target.mkdir(exist_ok=True)
                (source / name).replace(target / name)
