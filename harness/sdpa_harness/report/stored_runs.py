"""Finds stored runs, loads them as one pandas table, and orders them into a timeline for each platform and build.

Each run is cached as a Parquet file beside its results.jsonl, so that the JSON is parsed only once.
"""

import contextlib
import functools
import glob
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
from msgspec.structs import replace
from packaging.version import Version

from sdpa_cases.axes import AXES
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import as_usage_error, checksum, write_atomically
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts, untested_target_kernels
from sdpa_harness.results.records import Result, RunHeader, case_of
from sdpa_harness.results.runs import RESULTS_FILE, read_run, results_file

_INACTIVE_AFTER = timedelta(days=7)  # A timeline is inactive if its last run is this far behind its platform's newest.
_TEXT = pa.dictionary(pa.int32(), pa.string())
_FIELDS = {
    **dict.fromkeys(("case", "backend", "guard", "status", "known", "kernel"), _TEXT),
    **{"ratio": pa.float64(), "fingerprint": pa.int32()},
    **dict.fromkeys(("padding_rows", "reason", "rerun"), _TEXT),
}


@dataclass
class StoredRun:
    path: str
    header: RunHeader
    guards: list[GuardVerdict]
    untested_kernels: dict[str, str]  # This maps a guard to the kernel that it was written for, if that did not run.
    stamp: str  # The cache is valid while these checksums, of the run and of the code that judged it, are unchanged.

    @property
    def order(self) -> tuple[datetime, list[str | int]]:
        """Runs without a time come from an earlier release, so they go first, with night-9 before night-10."""
        started = self.header.started or datetime.min
        name = [int(w) if w.isdecimal() else w for w in re.split("([0-9]+)", f"{self.header.label} {self.path}")]
        return (started.replace(tzinfo=started.tzinfo or timezone.utc), name)


class Text(str):
    """A string that remembers which of its parts name a run, so that a document can link them."""

    parts: list[tuple[str, StoredRun | None]]

    def __new__(cls, *parts: str, run: StoredRun | None = None) -> "Text":
        text = super().__new__(cls, "".join(parts))
        text.parts = [each for part in parts for each in (part.parts if isinstance(part, Text) else [(part, run)])]
        return text


def find_runs(paths: Iterable[Path]) -> list[StoredRun]:
    """Returns the runs in these files and folders, the earliest first. A run and its copy count once."""
    files = {file.resolve(): file for given in sorted(paths, reverse=True) for file in _files_under(given)}
    if not files:
        raise UsageError("no run is given")
    runs = sorted((_read(file, [])[0] for file in files.values()), key=lambda run: run.order, reverse=True)
    # Two runs that have no time may be equal to the last byte, and still be two runs.
    distinct = {run.stamp if run.header.started else run.path: run for run in runs}
    return sorted(distinct.values(), key=lambda run: run.order)


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir() or results_file(path).exists():
        return [results_file(path)]
    # Unlike Path.rglob, this follows links and skips hidden folders, such as the one that holds a replaced run.
    if found := glob.glob(f"**/{RESULTS_FILE}", root_dir=path, recursive=True):
        return [path / name for name in sorted(found, reverse=True)]
    raise UsageError(f"{path}: there is no {RESULTS_FILE} in this folder or below it")


@functools.cache
def _code_checksum() -> int:
    """Covers the code that fills the cache: this file, results/, and the top-level modules with the guards' specs."""
    package = Path(__file__).parents[1]
    return sum(map(checksum, [Path(__file__), *package.glob("*.py"), *package.glob("results/*.py")]))


def _read(file: Path, columns: Sequence[str]) -> tuple[StoredRun, pa.Table]:
    copy_path, stamp = file.with_name(f"{file.name}.parquet"), f"{checksum(file)} {_code_checksum()}"
    path = str(file.parent if file.name == RESULTS_FILE else file)
    # The run is the source of truth. A cache file that is missing, damaged or out of date is written again.
    with (
        contextlib.suppress(OSError, ValueError, KeyError, msgspec.DecodeError, pa.ArrowException),
        parquet.ParquetFile(copy_path, page_checksum_verification=True) as copy,
    ):
        stored = msgspec.json.decode((copy.schema_arrow.metadata or {})[b"run"], type=StoredRun)
        if stored.stamp == stamp:
            stored.path = path
            return stored, copy.read(columns)
    run = read_run(file)
    run.results = list({result.key: result for result in run.results}.values())  # A killed run may repeat a check.
    fields = {name: pa.array(list(map(operator.attrgetter(name), run.results)), _FIELDS[name]) for name in _FIELDS}
    texts = [_failure_columns(result) if result.findings else (None, None, None) for result in run.results]
    for at, name in enumerate(("findings", "messages", "failure")):
        fields[name] = pa.array([each[at] for each in texts], _TEXT)
    stored = StoredRun(path, run.header, guard_verdicts(run), untested_target_kernels(run), stamp)
    table, buffer = pa.table(fields, metadata={"run": msgspec.json.encode(stored)}), pa.BufferOutputStream()
    parquet.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    with contextlib.suppress(UsageError):  # In a read-only folder, the run is parsed each time.
        write_atomically(copy_path, [buffer.getvalue().to_pybytes()])
    return stored, table.select(columns)


def _failure_columns(result: Result) -> tuple[str, str, str]:
    brief = replace(result, log=None, findings=[replace(each, picture=None, where=[]) for each in result.findings])
    kinds, messages = zip(*((each.kind, each.message) for each in result.findings), strict=True)
    return " ".join(kinds), "; ".join(messages), msgspec.json.encode(brief).decode()


def read_table(runs: Sequence[StoredRun], columns: Sequence[str]) -> pd.DataFrame:
    """Returns these columns of the runs' checks, and a column `run` with the index of each check's run."""
    tables = [_read(results_file(Path(run.path)), columns)[1].replace_schema_metadata() for run in runs]
    indices = np.repeat(np.arange(len(runs), dtype=np.int32), [len(table) for table in tables])
    frame: pd.DataFrame = pa.concat_tables(tables).to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
    return frame.assign(run=indices)


def load(*runs: str | os.PathLike[str]) -> pd.DataFrame:
    """Returns a row for each check of these runs, with the run's label, the result and the case's axes.

    Each argument is a run's folder, its results.jsonl, or a folder of runs. docs/reports.md lists the columns.
    """
    found = find_runs(map(Path, runs))
    checks, headers = read_table(found, [*_FIELDS, "findings", "messages"]), [run.header for run in found]
    of_run = pd.DataFrame({"run": [run.path for run in found]})
    of_run["label"] = [run.header.label or run.path for run in found]
    for name in ("environment.platform", "environment.torch", "environment.torch_commit", "commit", "suite"):
        of_run[name.removeprefix("environment.")] = list(map(operator.attrgetter(name), headers))
    # The categories keep the runs' order, so that a table by label or version reads from old to new.
    of_run = of_run.astype({name: pd.CategoricalDtype(of_run[name].dropna().unique()) for name in of_run})
    of_run["started"] = pd.Series([each.started for each in headers], dtype="datetime64[us, UTC]")
    of_run["complete"] = [each.complete and each.shard in (None, "1/1") for each in headers]
    cases = list(map(case_of, checks["case"].cat.categories))
    axes = pd.DataFrame([case.axes() for case in cases], columns=list(AXES))
    for name, axis in AXES.items():
        # With 64 bits for every size, a month of nightly runs would take another gigabyte.
        fits = axis.type is int and not (axes[name] >= 2**31).any()
        dtype = "int32" if fits else {int: "int64", float: "float64", bool: "bool", str: "category"}[axis.type]
        axes[name] = axes[name].astype(pd.api.types.pandas_dtype(dtype))
    axes["after"] = pd.Categorical([case.after and case.after.id for case in cases])
    parts = (of_run.take(checks.pop("run").to_numpy()), checks, axes.take(checks["case"].cat.codes.to_numpy()))
    return pd.DataFrame({name: part[name].array for part in parts for name in part}, copy=False)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Runs that are compared with each other, the oldest first. Methods refer to a run by its index."""

    title: str
    runs: Sequence[StoredRun]
    is_active: bool = True

    @functools.cached_property
    def names(self) -> list[Text]:
        """Each run's label. A missing or repeated label is made unique with the run's torch, date or path."""
        uses = Counter((run.header.label, detail) for run in self.runs for detail in ("", *_name_details(run)))
        names = []
        for run in self.runs:
            label = run.header.label
            detail = next((each for each in _name_details(run) if uses[label, each] == 1), run.path)
            if label and uses[label, ""] > 1:
                label = f"{label} ({detail})"
            names.append(Text(label or detail, run=run))
        return names

    def phrase(self, template: str, *runs: int) -> Text:
        """Fills each {} of the template with the name of a run."""
        pairs = zip(template.split("{}"), [*(self.names[run] for run in runs), ""], strict=True)
        return Text(*itertools.chain(*pairs))

    def torch(self, run: int) -> str:
        return self.runs[run].header.environment.torch

    def changes(self, earlier: int, later: int) -> list[str]:
        then, now = _facts(self.runs[earlier].header), _facts(self.runs[later].header)
        return [f"{name} {then[name]} -> {now[name]}" for name in now if name in then and then[name] != now[name]]

    def describe_changes(self, earlier: int, later: int) -> str:
        return f"changed: {', '.join(self.changes(earlier, later)) or 'nothing that a run records'}"

    def are_parts_of_one_job(self, run: int, others: range) -> bool:
        """Returns whether the other runs only tried other cases or backends on the same torch."""
        asked = [(each.header.selection, each.header.backends) for each in self.runs]
        return all(self.torch(other) == self.torch(run) and asked[other] != asked[run] for other in others)

    def is_current(self, run: int) -> bool:
        """Returns whether the run's results are still the latest: any later run tried other cases or backends."""
        return self.is_active and self.are_parts_of_one_job(run, range(run + 1, len(self.runs)))

    @property
    def description(self) -> Text:
        count = f"{len(self.runs):,} run{'s' if len(self.runs) > 1 else ''}"
        parts = [f"{self.title}: {count}", self.phrase(", {} to {}", 0, -1)]
        if unfinished := [at for at, run in enumerate(self.runs) if not run.header.complete]:
            parts.append(self.phrase("; {} did not finish", unfinished[-1]))
        return Text(*parts, "" if self.is_active else "; no longer run")


def build_timelines(runs: Sequence[StoredRun], *, by_version: bool = False) -> list[Timeline]:
    """`runs` must be in the order of time."""
    timelines = []
    for platform in sorted({run.header.environment.platform for run in runs}):
        own = [run for run in runs if run.header.environment.platform == platform]
        groups = {"": sorted(own, key=_version)} if by_version else _split_by_build(own)
        for name, group in groups.items():
            title = f"{platform} ({name})" if len(groups) > 1 else platform
            is_recent = not group[-1].header.started or own[-1].order[0] - group[-1].order[0] <= _INACTIVE_AFTER
            timelines.append(Timeline(title, group, is_active=by_version or is_recent))
    return timelines


def _split_by_build(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    """Splits the runs into stable and nightly torch.

    A build that alternates with the newest build gets its own group, until it is absent for twice its longest gap.
    """
    groups: dict[str, list[StoredRun]] = {}
    for channel in ("stable", "nightly"):
        own = [run for run in runs if _version(run).is_devrelease == (channel == "nightly")]
        # A nightly's version changes every day, so only its suffix names the build.
        builds = [re.sub(r".*\.dev\d*", "nightly", run.header.environment.torch) for run in own]
        for run, build in zip(own, builds, strict=True):
            turns = [at for at, each in enumerate(builds) if each == build]
            gap = max((later - at for at, later in itertools.pairwise(turns)), default=0)
            alternates = build != builds[-1] and gap > 1 and len(builds) - turns[-1] <= 2 * gap
            groups.setdefault(f"torch {build}" if alternates else channel, []).append(run)
    return groups


def _version(run: StoredRun) -> Version:
    with as_usage_error(f"{run.path}: its torch version"):
        return Version(Version(run.header.environment.torch).public)  # A build's suffix says nothing of its age.


def _name_details(run: StoredRun) -> list[str]:
    started, torch = run.header.started, f"torch {run.header.environment.torch}"
    times = [f"{started:%Y-%m-%d}", f"{started:%Y-%m-%d %H:%M}"] if started else []
    return [*times, torch] if _version(run).is_devrelease else [torch, *times]  # A nightly's version is long.


def _facts(header: RunHeader) -> dict[str, str]:
    facts = {**header.environment.facts, "repeat": str(header.repeat), "harness": header.harness}
    facts |= {"torch commit": (header.environment.torch_commit or "")[:10], "commit": (header.commit or "")[:10]}
    if code := header.code:
        sums = {"your source": code.source, "your binaries": code.binaries, "harness code": code.harness, **code.files}
        facts |= {name: f"{value:08x}" for name, value in sums.items()}
    return {name: value for name, value in facts.items() if value}
