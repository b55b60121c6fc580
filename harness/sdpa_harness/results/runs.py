"""Reads and writes a run's folder. Its results.jsonl has a header line, and then a line for each check.

In a command's --out folder, an earlier run must never be mistaken for the new one, and no user's file may be lost.
"""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.results.failures import has_worse_status
from sdpa_harness.results.files import as_usage_error, json_line, locked, read_jsonl, remove_if_empty, write_atomically
from sdpa_harness.results.migrations import upgrade_run
from sdpa_harness.results.records import EXECUTED, RUN_SCHEMA, CheckKey, Reach, Result, Run, RunHeader

RESULTS_FILE = "results.jsonl"
JOB_BASELINE = "job-baseline.jsonl"  # With this copy, a report on another machine says what the job said.
REPLACED = ".replaced"  # This subfolder holds the earlier run until a command's own run is on disk.
REPORT_FILES = {"markdown": "report.md", "html": "report.html", "junit": "junit.xml", "csv": "results.csv"}
RUN_FILES = (RESULTS_FILE, JOB_BASELINE, *REPORT_FILES.values())
# Every file that the harness writes with this name or suffix matches this pattern near its start.
_SIGNATURES = {
    RESULTS_FILE: rb'\A.*"format": ?"run"',
    ".jsonl": rb'\A.*"format": ?"(run|baseline|capture)"',
    ".md": rb"\A\W*# (SDPA harness: |scaled_dot_product_attention on `)",
    ".html": rb"<title>SDPA harness: ",
    ".xml": rb'<testsuites name="sdpa-harness"',
    ".csv": rb"\A\W*platform,torch,case,backend,guard,status,",
    ".py": rb'\A"""Exits non-zero while the fault lives\.',
    ".toml": rb"\A# sdpa-harness fuzz found these",
}


def results_file(path: Path) -> Path:
    return path / RESULTS_FILE if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Reads a run from its folder or its results file."""
    return upgrade_run(Run(*read_jsonl(results_file(path), RUN_FORMAT)))


def _interned_key(result: Result) -> list[CheckKey]:
    """Returns the result's key. It also interns its names, which a million results share."""
    result.case, result.backend = sys.intern(result.case), sys.intern(result.backend)
    result.guard, result.kernel = result.guard and sys.intern(result.guard), result.kernel and sys.intern(result.kernel)
    return [result.key]


RUN_FORMAT = {"run": (RUN_SCHEMA, Result, _interned_key)}


class RunRecorder:
    """Collects a run. With a folder, each result is on disk as soon as it arrives."""

    def __init__(self, header: RunHeader, folder: Path | None, earlier: Iterable[Result] = ()) -> None:
        self.run = Run(replace(header, complete=False, unfinished=None, checks=None, reach=None), list(earlier))
        self._file = folder / RESULTS_FILE if folder else None
        self._write()
        if folder:
            for name in RUN_FILES:  # What is left of the earlier run can go, now that this one is on disk.
                (folder / REPLACED / name).unlink(missing_ok=True)
                if name != RESULTS_FILE:
                    (folder / name).unlink(missing_ok=True)
            remove_if_empty(folder / REPLACED)

    def keep_copy(self, baseline: Path | None) -> None:
        if baseline and self._file:
            with as_usage_error(baseline):
                shutil.copyfile(results_file(baseline), self._file.with_name(JOB_BASELINE))

    def add(self, result: Result) -> None:
        self.run.results.append(result)
        if self._file:
            with as_usage_error(self._file), self._file.open("ab") as file:
                file.write(json_line(result))

    def finish(self, *, complete: bool, why_not: str | None = None, reach: Reach | None = None) -> Run:
        """Sorts the results, completes the header and writes the file again."""
        header, by_key = self.run.header, dict[CheckKey, Result]()
        for result in self.run.results:
            if header.code and result.files:
                header.code.files |= result.files
            result.files = UNSET
            by_key[result.key] = _combine(by_key[result.key], result) if result.key in by_key else result
        self.run.results = [by_key[key] for key in sorted(by_key, key=CheckKey.order)]
        header.complete, header.checks, header.reach = complete, len(by_key), reach
        if reach:
            header.unfinished = f"{reach.limit} ended it after {reach}"
        elif not complete:
            header.unfinished = why_not
        matched = {finding.known for result in self.run.results for finding in result.findings}
        header.issues = {name: note for name, note in header.issues.items() if name in matched}
        self._write()
        return self.run

    def _write(self) -> None:
        if self._file:
            write_atomically(self._file, map(json_line, [self.run.header, *self.run.results]))


def _combine(first: Result, second: Result) -> Result:
    """Two tests may make the same check. Returns one result that loses the failure of neither."""
    if not (first.is_wrong and second.is_wrong):
        return max(first, second, key=lambda result: (result.is_wrong, result.status in EXECUTED))
    findings = first.findings + [each for each in second.findings if each not in first.findings]
    worse = second if has_worse_status(second, first) else first
    return replace(worse, findings=findings, known=first.known if second.known else None)


def foreign_file_error(path: Path) -> UsageError:
    return UsageError(f"{path} was not written by sdpa-harness; move it, or choose another --out")


def require_own_files(files: Iterable[Path]) -> None:
    """Raises if one of these files exists, and the harness did not write it."""
    for path in files:
        with as_usage_error(path):
            if path.exists():
                with path.open("rb") as file:
                    head = file.read(4096).lstrip()
                if head and not re.search(_SIGNATURES.get(path.name, _SIGNATURES[path.suffix]), head):
                    raise foreign_file_error(path)


def delete_own_files(files: Iterable[Path]) -> None:
    """Deletes a command's earlier files, so that they cannot be mistaken for new ones if the command fails."""
    paths = list(files)
    require_own_files(paths)
    for path in paths:
        with as_usage_error(path):
            path.unlink(missing_ok=True)


@contextmanager
def claim_folder(folder: Path | None, inputs: Iterable[str | Path | None] = ()) -> Iterator[None]:
    """Locks the folder, and sets its earlier run aside until the new one starts. Enter it before anything can fail."""
    if folder is None:
        yield
        return
    for given in filter(None, inputs):
        if results_file(Path(given)).resolve() in [(folder / name).resolve() for name in RUN_FILES]:
            raise UsageError(f"{given} is read by this command, and --out would overwrite it; choose another folder")
    with locked(folder / RESULTS_FILE):
        require_own_files(folder / name for name in RUN_FILES)
        move_run(folder, folder / REPLACED)
        yield


def move_run(source: Path, target: Path) -> None:
    with as_usage_error(source):
        for name in RUN_FILES:
            if (source / name).exists():
                target.mkdir(exist_ok=True)
                (source / name).replace(target / name)
