"""Finds stored runs and loads them as one pandas table. A Parquet copy beside each run saves parsing it again."""

import contextlib
import functools
import glob
import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
from msgspec.structs import replace

from sdpa_cases.axes import AXES
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import checksum, write_atomically
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts, untested_purposes
from sdpa_harness.results.records import Result, RunHeader, case_of
from sdpa_harness.results.runs import RESULTS_FILE, read_run, results_file

COPY_SCHEMA = 2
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
    untested_kernels: dict[str, str]  # Each of these guards was written for a kernel that did not run.
    stamp: str  # This has the copy's schema, and checksums of the run and of the code that judged it.

    @property
    def order(self) -> tuple[datetime, list[str | int]]:
        """Runs without a time come from an earlier release, so they go first, with night-9 before night-10."""
        started = self.header.started or datetime.min
        name = [int(w) if w.isdecimal() else w for w in re.split("([0-9]+)", f"{self.header.label} {self.path}")]
        return (started.replace(tzinfo=started.tzinfo or timezone.utc), name)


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
    """Covers the code that fills a copy: this file, results/, and the top-level modules with the guards' specs."""
    package = Path(__file__).parents[1]
    return sum(map(checksum, [Path(__file__), *package.glob("*.py"), *package.glob("results/*.py")]))


def _read(file: Path, columns: Sequence[str]) -> tuple[StoredRun, pa.Table]:
    copy_path, stamp = file.with_name(f"{file.name}.parquet"), f"{COPY_SCHEMA} {checksum(file)} {_code_checksum()}"
    path = str(file.parent if file.name == RESULTS_FILE else file)
    # The run is the source of truth. A copy that is missing, damaged or out of date is made again.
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
    stored = StoredRun(path, run.header, guard_verdicts(run), untested_purposes(run), stamp)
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
    """Returns these columns of the runs' checks, and each one's index among the runs as `run`."""
    tables = [_read(results_file(Path(run.path)), columns)[1].replace_schema_metadata() for run in runs]
    indices = np.repeat(np.arange(len(runs), dtype=np.int32), [len(table) for table in tables])
    frame: pd.DataFrame = pa.concat_tables(tables).to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
    return frame.assign(run=indices)


def load(*runs: str | os.PathLike[str]) -> pd.DataFrame:
    """Returns a row for each check of these runs, with the run's label, the result and the case's axes.

    Each argument is a run's folder, its results.jsonl, or a folder of runs. docs/history.md lists the columns.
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
        # With 64 bits for every size, a month of nights would take another gigabyte.
        fits = axis.type is int and not (axes[name] >= 2**31).any()
        dtype = "int32" if fits else {int: "int64", float: "float64", bool: "bool", str: "category"}[axis.type]
        axes[name] = axes[name].astype(pd.api.types.pandas_dtype(dtype))
    axes["after"] = pd.Categorical([case.after and case.after.id for case in cases])
    parts = (of_run.take(checks.pop("run").to_numpy()), checks, axes.take(checks["case"].cat.codes.to_numpy()))
    return pd.DataFrame({name: part[name].array for part in parts for name in part}, copy=False)
