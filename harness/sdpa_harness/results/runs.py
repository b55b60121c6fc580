"""Reads, writes, merges and resumes stored runs. A run's results.jsonl has a header line and a line for each check.

In a command's --out folder, an earlier run must never be mistaken for the new one, and no user's file may be lost.
"""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.origins import origin_of
from sdpa_harness.results import files
from sdpa_harness.results.failures import has_worse_status
from sdpa_harness.results.files import as_usage_error, checksum, json_line, remove_if_empty, write_atomically
from sdpa_harness.results.migrations import upgrade_run
from sdpa_harness.results.records import EXECUTED, RUN_SCHEMA, CheckKey, Gates, Reach, Result, Run, RunHeader, case_of

RESULTS_FILE = "results.jsonl"
JOB_BASELINE = "job-baseline.jsonl"  # This copy of the baseline lets another machine reach the same verdicts.
REPLACED = ".replaced"  # This subfolder holds the earlier run until a command's own run is on disk.
REPORT_FILES = {"markdown": "report.md", "html": "report.html", "junit": "junit.xml", "csv": "results.csv"}
RUN_FILES = (RESULTS_FILE, JOB_BASELINE, *REPORT_FILES.values())
_MACHINE = ("cpu", "gpu", "driver")  # These may differ, since a run may resume on another machine of its platform.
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
    return upgrade_run(Run(*files.read_jsonl(results_file(path), RUN_FORMAT)))


def _interned_key(result: Result) -> list[CheckKey]:
    """Returns the result's key. It also interns its names, which a million results share."""
    result.case, result.backend = sys.intern(result.case), sys.intern(result.backend)
    if result.guard:
        result.guard = sys.intern(result.guard)
    if result.kernel:
        result.kernel = sys.intern(result.kernel)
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

    def copy_baseline(self, baseline: Path | None) -> None:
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
    """Merges two results of one check, which two tests may both run. The failures of both are kept."""
    if not (first.is_wrong and second.is_wrong):
        return max(first, second, key=lambda result: (result.is_wrong, result.status in EXECUTED))
    findings = first.findings + [each for each in second.findings if each not in first.findings]
    worse = second if has_worse_status(second, first) else first
    return replace(worse, findings=findings, known=first.known if second.known else None)


def foreign_file_error(path: Path) -> UsageError:
    return UsageError(f"{path} was not written by sdpa-harness; move it, or choose another --out")


def require_own_files(paths: Iterable[Path]) -> None:
    """Raises if one of these files exists, and the harness did not write it."""
    for path in paths:
        with as_usage_error(path):
            if path.exists():
                with path.open("rb") as file:
                    head = file.read(4096).lstrip()
                if head and not re.search(_SIGNATURES.get(path.name, _SIGNATURES[path.suffix]), head):
                    raise foreign_file_error(path)


def delete_own_files(paths: Iterable[Path]) -> None:
    """Deletes a command's earlier files, so that they cannot be mistaken for new ones if the command fails."""
    paths = list(paths)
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
    with files.locked(folder / RESULTS_FILE):
        require_own_files(folder / name for name in RUN_FILES)
        _move_run(folder, folder / REPLACED)
        yield


def set_aside(folder: Path | None, baseline: str | None) -> None:
    """For a command that fails before it has claimed its folder, whose earlier run must not pass for the new one."""
    with suppress(UsageError), claim_folder(folder, inputs=[baseline]):
        pass


def _move_run(source: Path, target: Path) -> None:
    with as_usage_error(source):
        for name in RUN_FILES:
            if (source / name).exists():
                target.mkdir(exist_ok=True)
                (source / name).replace(target / name)


def _request(header: RunHeader) -> dict[str, object]:
    versions = {"platform": header.environment.platform, "torch": header.environment.torch, "harness": header.harness}
    options = {"suite": header.suite, "conditions": header.where, "guards": header.guards, "repeat": header.repeat}
    return {**versions, **options}


def _libraries(header: RunHeader) -> dict[str, object]:
    details = {name: value for name, value in header.environment.details.items() if name not in _MACHINE}
    return {**details, "harness checksum": header.code and header.code.harness}


def _users_code(header: RunHeader) -> dict[str, object]:
    return {"source checksum": header.code.source, "binaries' checksum": header.code.binaries} if header.code else {}


def _all_settings(header: RunHeader) -> dict[str, object]:
    names = [Path(file).name for file in (header.baseline_file or "none", *header.known_issues)]
    rules = {"gate": header.gate, "--fail-on": header.fail_on, "baseline and known issues": names}
    return {**_request(header), **_libraries(header), **_users_code(header), **rules}


def _first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            return f"{name} {ours.get(name)}, not {theirs.get(name)}"
    return None


def header_mismatch(one: RunHeader, other: RunHeader) -> str | None:
    """Returns why two headers cannot belong to one run, or None."""
    return _first_difference(_all_settings(one), _all_settings(other))


def join_gates(one: Gates, other: Gates) -> Gates:
    return {case: list(dict.fromkeys([*one.get(case, ()), *other.get(case, ())])) for case in one | other}


def merge_shards(shards: Mapping[Path, Run]) -> Run:
    first_path, first = next(iter(shards.items()))
    count = (first.header.shard or "1/1").partition("/")[2]
    paths: dict[int, Path] = {}
    header = replace(first.header, shard=None, code=first.header.code and replace(first.header.code, files={}))
    for path, shard in shards.items():
        index, _, of = (shard.header.shard or "1/1").partition("/")
        if why := header_mismatch(shard.header, first.header):
            raise UsageError(f"{path} does not belong with {first_path}: it has {why}")
        if not (index.isdecimal() and of.isdecimal() and int(of) == int(count) and 1 <= int(index) <= int(of)):
            raise UsageError(f"{path} is shard {index}/{of}, and {first_path} is one of {count}")
        if paths.setdefault(int(index), path) != path:
            raise UsageError(f"{paths[int(index)]} and {path} are both shard {index}/{of}")
        if not shard.header.complete:
            raise UsageError(f"{path} did not finish; continue it with --resume")
        header.issues = header.issues | shard.header.issues
        header.patches = list(dict.fromkeys([*header.patches, *shard.header.patches]))
        header.ships_with = join_gates(header.ships_with, shard.header.ships_with)
        header.required = list(dict.fromkeys([*header.required, *shard.header.required]))
        if header.code and shard.header.code:
            for file, crc in shard.header.code.files.items():
                if header.code.files.setdefault(file, crc) != crc:
                    raise UsageError(f"{path} ran with another {file}; run all shards with the same one")
    if len(paths) < int(count):
        missing = [f"{at}/{count}" for at in range(1, min(int(count), len(paths) + 20) + 1) if at not in paths]
        raise UsageError(f"missing shard {', '.join(missing)}")
    results = [result for shard in shards.values() for result in shard.results]
    for key, times in Counter(result.key for result in results).most_common(1):
        if times > 1:
            raise UsageError(f"two shards hold {key.backend} on {key.case}, so they were cut from different lists")
    if len({frozenset(result.backend for result in shard.results) for shard in shards.values() if shard.results}) > 1:
        raise UsageError("the shards ran different backends")
    header.started = min((shard.header.started for shard in shards.values() if shard.header.started), default=None)
    return Run(header, results)


def merge_folders(shards: list[Path], out: Path) -> Run:
    resolved = [results_file(path).resolve() for path in shards]
    with claim_folder(out, inputs=shards):
        if len(set(resolved)) < len(resolved):
            raise UsageError("a shard is given twice")
        run = merge_shards({path: read_run(path) for path in shards})
        copy = resolved[0].with_name(JOB_BASELINE)
        if len({checksum(file.with_name(copy.name)) for file in resolved}) > 1:
            raise UsageError(f"the shards were judged against different baselines, or some lack their {copy.name}")
        recorder = RunRecorder(run.header, out, run.results)
        recorder.copy_baseline(copy if copy.exists() else None)
        return recorder.finish(complete=True)


def results_to_keep(folder: Path, header: RunHeader, planned: Collection[CheckKey]) -> tuple[list[Result], int]:
    """Returns the valid results of the run that `claim_folder` set aside, and how many others are out of date."""
    if not (folder / REPLACED / RESULTS_FILE).exists():
        return [], 0
    _move_run(folder / REPLACED, folder)  # If resuming is refused, the folder stays as it was.
    remove_if_empty(folder / REPLACED)
    earlier = read_run(folder)
    old, unplanned = earlier.header, [result for result in earlier.results if result.key not in planned]
    why = _first_difference(_request(old), _request(header))
    if old.shard != header.shard:
        why = f"shard {old.shard or '1/1'}, not {header.shard or '1/1'}"
    if unplanned and not why:
        why = f"a check that this run lacks, {unplanned[0].backend} on {unplanned[0].case}"
    if why:
        raise UsageError(f"cannot resume {folder}: it has {why}")
    if _libraries(old) != _libraries(header) or header.timeout < old.timeout or not (old.code and header.code):
        return [], len(earlier.results)
    sums = old.code.files | {file: crc for each in earlier.results for file, crc in (each.files or {}).items()}
    is_same_code = _users_code(old) == _users_code(header) and all(checksum(Path(file)) == sums[file] for file in sums)
    header.code.files = sums if is_same_code else {}

    def is_valid(result: Result) -> bool:
        if result.failed_outside_kernel or result.status == "out_of_memory":
            return False
        if case_of(result.case).problem.function or result.guard in header.patches:  # Their files are not tracked.
            return False
        if origin_of(result.backend).is_users_code or origin_of(result.guard or "").is_users_code:
            # A process that crashed or hung could not report which files it had read.
            return is_same_code and result.status not in ("crash", "timeout")
        return result.status != "timeout" or header.timeout == old.timeout

    kept = list(filter(is_valid, earlier.results))
    return kept, len(earlier.results) - len(kept)
