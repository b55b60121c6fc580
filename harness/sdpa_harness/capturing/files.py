"""Writes a capture (the record of a program's attention calls): its JSON lines, real tensors and call counters.

An earlier capture at the same path is kept until the new one is complete. A write that fails never raises, since it
happens inside the program's call. This module does not import torch.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from sdpa_cases import CaseError, captured
from sdpa_cases.captured import Line
from sdpa_harness.capturing.signals import raise_if_programs
from sdpa_harness.capturing.startup.sitecustomize import INTACT, LOST, mark_lost
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import as_usage_error, json_line, locked, write_atomically

DEFAULT_PATH = Path("capture.jsonl")
RIGHT, WRONG, BACKWARD = "right", "wrong", "backward"  # Any other outcome is the reason why a call was not judged.
_HEADER = json_line(captured.Header(captured.SCHEMA, "capture"))
_Key = tuple[str, str, str]  # A module, a kernel and an outcome.


class Draft:
    """A capture that is being written. Each process of the program has one, for the same path.

    What keeps changing, such as the counts, is in a hidden folder beside it, and so outlives a process however it ends.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, path.with_name(f".{path.name}.scratch")
        self.has_ended_well = False  # Unless this is set, an earlier capture is kept, and the draft stays beside it.
        self.loss: str | None = None  # This says why something could not be written.
        self._start_process()

    def _start_process(self) -> None:
        self._pid, self._name, self._lock = os.getpid(), f"{time.time_ns()}-{os.getpid()}", threading.RLock()
        self._counts, self._offsets, self._counter_bytes = Counter[_Key](), dict[_Key, int](), 0
        self._files: dict[str, int] = {}  # They stay open, since closing one is slow on a network's disk.

    @contextlib.contextmanager
    def noting_loss(self) -> Iterator[None]:
        """Holds this process's lock on the files. An error in the block only marks the capture as incomplete."""
        if self._pid != os.getpid():  # A forked child has its own counts.
            self._start_process()
        with self._lock:
            try:
                yield
            except Exception as error:
                raise_if_programs(error)
                if not self.loss:
                    self.loss = getattr(error, "strerror", None) or str(error).rpartition(": ")[2] or repr(error)
                    mark_lost(str(self.scratch), self.loss)

    def start(self) -> None:
        with self.noting_loss():
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            (self.scratch / INTACT).touch()
        with self.noting_loss():
            self._append(b"")

    def append(self, line: Line) -> int:
        """Appends a line, whole or not at all. Returns its size in bytes, or 0 if it could not be written."""
        with self.noting_loss():
            return self._append(json_line(line))
        return 0

    def _append(self, content: bytes) -> int:
        with self.path.open("r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            try:
                _write_at(file.fileno(), content if size else _HEADER + content, size)
            except OSError:
                file.truncate(size)
                raise
        return len(content)

    def store_values(self, content: bytes) -> str | None:
        """Stores a safetensors file beside the capture, and returns the hash that names it."""
        with self.noting_loss():
            name = captured.digest(content)
            write_atomically(captured.values_folder(self.path) / f"{name}.safetensors", [content])
            return name
        return None

    def set_latest(self, line: Line) -> None:
        """Stores a line in place of this process's previous one. The capture gets the last, even after a crash."""
        with self.noting_loss():
            self._write_scratch("latest", json_line(line), 0)

    def count(self, module: str, kernel: str, outcome: str, calls: int = 1) -> None:
        """A process's file has a line for each counter: its value, in a fixed width, and then its key."""
        key = (module, kernel, outcome)
        with self.noting_loss():
            self._counts[key] += calls
            value = b"%20d" % self._counts[key]
            if key in self._offsets:
                self._write_scratch("counts", value, self._offsets[key])
            else:
                line = b"%b %b\n" % (value, json.dumps(key).encode())
                self._write_scratch("counts", line, self._counter_bytes)
                self._offsets[key] = self._counter_bytes
                self._counter_bytes += len(line)

    def _write_scratch(self, suffix: str, content: bytes, offset: int) -> None:
        if suffix not in self._files:
            self._files[suffix] = os.open(self.scratch / f"{self._name}.{suffix}", os.O_WRONLY | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._files[suffix]).atexit = False  # The last calls may come after that.
        _write_at(self._files[suffix], content, offset)

    def finish(self) -> list[Line]:
        """Adds what all processes have left in the hidden folder. Returns all lines, even any that found no room."""
        lines, last_lines, counts = list[Line](), list[Line](), Counter(self._counts)
        if not self.loss and not (self.scratch / INTACT).exists():
            reasons = (file.name.removeprefix(LOST) for file in self.scratch.glob(f"{LOST}*"))
            self.loss = next(reasons, "its files were removed, or the disk is full")
        with self.noting_loss():
            for file in sorted(self.scratch.glob("*.latest")):
                with contextlib.suppress(msgspec.DecodeError):  # The disk was full.
                    last_lines.append(msgspec.json.decode(file.read_bytes().partition(b"\n")[0], type=Line))
            for file in sorted(self.scratch.glob("*.counts")):
                for text in file.read_text().split("\n")[:-1] if file.stem != self._name else []:
                    calls, key = text.split(maxsplit=1)
                    counts[tuple(json.loads(key))] += int(calls)
        shutil.rmtree(self.scratch, ignore_errors=True)
        with self.noting_loss():
            lines = [msgspec.json.decode(text, type=Line) for text in self.path.read_bytes().splitlines()[1:]]
        written = {(line.module, line.case) for line in lines}
        last_lines = [line for line in last_lines if (line.module, line.case) not in written]
        last_lines += [_line_of_count(*key, calls) for key, calls in (+counts).items()]
        for line in last_lines:
            self.append(line)
        return lines + last_lines


def _write_at(descriptor: int, content: bytes, offset: int) -> None:
    while content:  # A disk that fills up takes a part, and raises only at the next write.
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def _line_of_count(module: str, kernel: str, outcome: str, calls: int) -> Line:
    if outcome == BACKWARD:
        return Line(module=module, kernel=kernel, backwards=calls)
    if outcome in (RIGHT, WRONG):
        return Line(module=module, kernel=kernel, calls=calls, judged=calls, failed=calls if outcome == WRONG else 0)
    return Line(module=module, kernel=kernel, calls=calls, unjudged=outcome)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[tuple[Draft, list[Line]]]:
    """Like `replacing`. Under torchrun each rank writes a file of its own, and adds that to the capture at the end."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdigit() and ranks.isdigit() and int(ranks) > 1):
        with replacing(path) as started:
            yield started
        return
    _read_earlier(path)  # This refuses a bad path before the program runs.
    path, pid, draft = path.resolve(), os.getpid(), None
    part = path.with_name(f"{path.stem}.rank{int(rank)}.jsonl")
    try:
        with replacing(part) as (draft, lines):
            yield draft, lines
    finally:
        # The ranks do not wait for each other to end, since a program may capture on only some of them.
        if draft and draft.path == part and os.getpid() == pid:
            with draft.noting_loss(), locked(path, wait=True):
                _merge_rank(draft, path, int(rank))


def _merge_rank(draft: Draft, path: Path, rank: int) -> None:
    lines = draft.path.read_bytes().removeprefix(_HEADER)
    earlier, rank_line = _read_earlier(path), json_line(Line(rank=rank))
    if earlier and not lines:
        draft.path.unlink()
        return
    # The earlier capture belongs to this job if other ranks have written it since this process began.
    is_from_other_ranks = b'{"rank":' in earlier and rank_line not in earlier
    is_this_jobs = is_from_other_ranks and path.stat().st_mtime >= psutil.Process().create_time()
    if is_this_jobs or not earlier or _may_replace(draft, lines):
        write_atomically(draft.path, [earlier if is_this_jobs else _HEADER, lines, rank_line])
        _replace(path, draft, earlier)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[tuple[Draft, list[Line]]]:
    """Yields a draft, and a list that gets its lines at the end. The draft's path then says where it has stayed."""
    with contextlib.ExitStack() as stack:
        with _unless_disk_is_full():
            stack.enter_context(locked(path.resolve()))
        earlier, path = _read_earlier(path), path.resolve()
        draft_path = path.with_name(f"{path.stem}.partial.jsonl") if earlier else path
        earlier_draft = _read_earlier(draft_path)  # The draft must not overwrite another kind of file either.
        with _unless_disk_is_full(), as_usage_error(draft_path):
            draft_path.write_bytes(b"")
        draft, lines, pid = Draft(draft_path), list[Line](), os.getpid()
        draft.start()
        try:
            yield draft, lines
        finally:
            if os.getpid() == pid:  # A forked child may leave the block too.
                lines += draft.finish()
                with draft.noting_loss():
                    if earlier and _may_replace(draft, draft.path.read_bytes()):
                        _replace(path, draft, earlier)
                    elif earlier_draft and not lines:
                        write_atomically(draft.path, [earlier_draft])
                    elif earlier and not lines:
                        draft.path.unlink()


@contextlib.contextmanager
def _unless_disk_is_full() -> Iterator[None]:
    """A bad path is refused. A full disk is no reason to stop a program, and the draft's first write will note it."""
    try:
        yield
    except UsageError as error:
        if getattr(error.__context__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _may_replace(draft: Draft, content: bytes) -> bool:
    return draft.has_ended_well and not draft.loss and b'"case":' in content


def _replace(path: Path, draft: Draft, earlier: bytes) -> None:
    """Moves a draft and its tensors to the capture's path. `earlier` is the content that it replaces."""
    values, draft_values = captured.values_folder(path), captured.values_folder(draft.path)
    content = draft.path.read_bytes()
    for file in draft_values.glob("*.safetensors"):
        if f'"{file.stem}"'.encode() in content:
            values.mkdir(exist_ok=True)
            file.replace(values / file.name)
    draft.path = draft.path.replace(path)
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
