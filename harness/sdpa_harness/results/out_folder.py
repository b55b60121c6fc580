"""Claims a command's --out folder, so that no earlier run there can pass for the new one."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import blaming
from sdpa_harness.results.locks import locked
from sdpa_harness.results.run_file import REPLACED, REPORT_FILES, RESULTS_FILE, results_file


@contextlib.contextmanager
def claimed(folder: Path | None, inputs: Iterable[str | Path | None] = ()) -> Iterator[None]:
    """Locks the folder and sets its earlier run aside until the new one records. Enter it before anything can fail."""
    if folder is None:
        yield
        return
    for given in filter(None, inputs):
        if results_file(Path(given)).resolve() == (folder / RESULTS_FILE).resolve():
            raise UsageError(f"{given} is read by this command, and --out would overwrite it; choose another folder")
    with locked(folder / RESULTS_FILE):
        _move(folder, folder / REPLACED)
        yield


def put_back(folder: Path) -> None:
    """Restores the earlier run that `claimed` set aside."""
    _move(folder / REPLACED, folder)
    with contextlib.suppress(OSError):
        (folder / REPLACED).rmdir()


def _move(source: Path, target: Path) -> None:
    with blaming(source):
        for name in (RESULTS_FILE, *REPORT_FILES.values()):
            if (source / name).exists():
                target.mkdir(exist_ok=True)
                (source / name).replace(target / name)
