"""Guards a command's --out folder: no earlier run there may pass for the new one, and no one else's file may go."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import blaming
from sdpa_harness.results.locks import locked
from sdpa_harness.results.run_file import REPLACED, RESULTS_FILE, RUN_FILES, results_file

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
