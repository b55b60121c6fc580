"""Writes a capture (the record of a program's attention calls): its JSON lines, real tensors and call counters.

An earlier capture at the same path is kept until the new one is complete. The counters are files, so that they outlive
a process however it ends. This module does not import torch.
"""

import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from sdpa_cases import CaseError, captured
from sdpa_cases.captured import Line
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import as_usage_error, json_line, locked, write_atomically

DEFAULT_PATH = Path("capture.jsonl")
RIGHT, WRONG, BACKWARD = "right", "wrong", "backward"  # Any other outcome is the reason why a call was not judged.
_Key = tuple[str, str, str]  # A module, a kernel and an outcome.


@dataclass
class Draft:
    path: Path  # The capture is being written here.
    is_incomplete: bool = False  # If set, the earlier capture is kept, and the draft stays beside it.


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Draft]:
    """Starts a capture. Under torchrun each rank writes a file of its own, and adds that to the capture at the end."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdigit() and ranks.isdigit() and int(ranks) > 1):
        with replacing(path) as draft:
            yield draft
        return
    _read_earlier(path)  # This refuses a bad path before the program runs.
    part = path.resolve().with_name(f"{path.stem}.rank{int(rank)}.jsonl")
    draft = Draft(part, is_incomplete=True)
    try:
        with replacing(part) as draft:
            yield draft
    finally:
        # The ranks do not wait for each other to end, since a program may capture on only some of them.
        if part.exists() and not draft.is_incomplete:
            with locked(path.resolve(), wait=True):
                _merge_rank(part, path.resolve(), int(rank))


def _merge_rank(part: Path, path: Path, rank: int) -> None:
    header, _, lines = part.read_bytes().partition(b"\n")
    earlier, rank_line = _read_earlier(path), json_line(Line(rank=rank))
    if earlier and not lines:
        part.unlink()
        return
    # The earlier capture belongs to this job if other ranks have written it since this process began.
    is_from_other_ranks = b'{"rank":' in earlier and rank_line not in earlier
    is_this_jobs = is_from_other_ranks and path.stat().st_mtime >= psutil.Process().create_time()
    write_atomically(part, [earlier if is_this_jobs else header + b"\n", lines, rank_line])
    _replace(path, part, earlier)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Draft]:
    """Starts a capture. An earlier capture at the path is kept until the block ends with something recorded."""
    with locked(path.resolve()):
        earlier, path = _read_earlier(path), path.resolve()
        draft = Draft(path.with_name(f"{path.stem}.partial.jsonl") if earlier else path)
        _read_earlier(draft.path)  # The draft must not overwrite another kind of file either.
        header = json_line(captured.Header(captured.SCHEMA, "capture"))
        write_atomically(draft.path, [header])
        try:
            yield draft
        finally:
            if earlier and draft.path.exists():
                if draft.path.stat().st_size == len(header):
                    draft.path.unlink()
                elif not draft.is_incomplete:
                    _replace(path, draft.path, earlier)


def _replace(path: Path, draft: Path, earlier: bytes) -> None:
    """Moves a draft and its tensors to the capture's path. `earlier` is the content that it replaces."""
    values, draft_values = captured.values_folder(path), captured.values_folder(draft)
    with as_usage_error(path):
        content = draft.read_bytes()
        for file in draft_values.glob("*.safetensors"):
            if f'"{file.stem}"'.encode() in content:
                values.mkdir(exist_ok=True)
                file.replace(values / file.name)
        draft.replace(path)
        shutil.rmtree(draft_values, ignore_errors=True)
        # Tensors that only the earlier capture used would otherwise be shared along with the new capture.
        for file in values.glob("*.safetensors"):
            if (name := f'"{file.stem}"'.encode()) in earlier and name not in content:
                file.unlink()


def _read_earlier(path: Path) -> bytes:
    """Returns the capture that is at this path already, if any. Raises UsageError if none may be written there."""
    if path.suffix.lower() == ".toml":
        raise UsageError(f"{path} would be read as a TOML suite; name a capture such as {DEFAULT_PATH}")
    with as_usage_error(path):
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return b""
    try:
        captured.open_capture(path)
    except CaseError as error:
        raise UsageError(f"only a capture is overwritten, and {error}") from None
    return path.read_bytes()


def append(path: Path, line: Line) -> int:
    """Appends a line in one write, so that the lines of several processes do not mix. Returns its size in bytes."""
    with as_usage_error(path), path.open("ab", buffering=0) as file:
        return file.write(json_line(line))


def store_values(path: Path, content: bytes) -> str:
    """Stores a safetensors file beside the capture, and returns the hash that names it."""
    name = captured.digest(content)
    write_atomically(captured.values_folder(path) / f"{name}.safetensors", [content])
    return name


class CallCounter:
    """Keeps a file for each process, with a line for each counter: its value, in a fixed width, and then its key."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, 0
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def add(self, module: str, kernel: str, outcome: str, calls: int = 1) -> None:
        key = (module, kernel, outcome)
        with self._lock:
            if self._process != os.getpid():  # A forked child starts its own file.
                self._open_file()
            if key not in self._offsets:
                self._offsets[key] = self._file.tell()
                self._file.write(b"%20d %b\n" % (0, json.dumps(key).encode()))
            self._counts[key] += calls
            os.pwrite(self._file.fileno(), b"%20d" % self._counts[key], self._offsets[key])

    def _open_file(self) -> None:
        # A process may outlive its capture. The folder is gone then, and nobody will read the counts.
        path = self._folder / f"{time.time_ns()}-{os.getpid()}" if self._folder.is_dir() else Path(os.devnull)
        self._file, self._counts, self._offsets = path.open("wb", buffering=0), Counter[_Key](), dict[_Key, int]()
        self._process = os.getpid()


@contextlib.contextmanager
def counting(capture: Path) -> Iterator[tuple[Path, list[Line]]]:
    """Yields a folder for all processes' counters, and a list. On exit, appends the totals to the list and capture."""
    with tempfile.TemporaryDirectory(prefix="sdpa-harness-", ignore_cleanup_errors=True) as folder:
        lines: list[Line] = []
        try:
            yield Path(folder), lines
        finally:
            lines += _read_counters(Path(folder))
            if capture.exists():
                for line in lines:
                    append(capture, line)


def _read_counters(folder: Path) -> Iterator[Line]:
    total = Counter[_Key]()
    for file in sorted(folder.iterdir()):
        for line in file.read_text().splitlines():
            count, key = line.split(maxsplit=1)
            total[tuple(json.loads(key))] += int(count)
    for (module, kernel, outcome), calls in (+total).items():
        if outcome == BACKWARD:
            yield Line(module=module, kernel=kernel, backwards=calls)
        elif outcome in (RIGHT, WRONG):
            yield Line(module=module, kernel=kernel, calls=calls, judged=calls, failed=calls if outcome == WRONG else 0)
        else:
            yield Line(module=module, kernel=kernel, calls=calls, unjudged=outcome)
