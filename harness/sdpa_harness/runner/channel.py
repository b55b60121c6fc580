"""Holds what a parent and its worker process share: the requests, a clock, the worker's log and its early replies.

The last three lie in shared memory and in files, so they outlive a crash, and a write wakes nobody. Nothing here knows
of attention, and it is quick to import.
"""

import contextlib
import fcntl
import mmap
import os
import re
import struct
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import IO, Any, Generic, TypeVar

from sdpa_harness.errors import HarnessError, HarnessFault

Reply = TypeVar("Reply")

# The fields are an activity's start, its multiple of the timeout (0 outside a call), made_a_call and is_importing.
_CLOCK = struct.Struct("dddd")
CLOCK_BYTES = _CLOCK.size

_TAIL_BYTES = 2000  # A result keeps this much of the log.
_READ_BYTES = 2**16
_MAX_LOG_BYTES = 2**22
# This matches the end of Python's dump after a crash, which would crowd out the frames of the code under test.
_DUMP_NOISE = re.compile(
    rb'^(Extension modules: .*|  File "(.*sdpa_harness/(runner|checks)/\w+\.py|<string>)", line \d+ in .*)\n?',
    re.MULTILINE,
)


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """Asks the worker to call a function. It is given by name, so that the parent need not import it."""

    function: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class ParentState:
    """The import path, working directory and environment variables that a worker takes over from its parent."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class Clock:
    """Tells the parent what the worker is doing, and since when."""

    def __init__(self, fd: int) -> None:
        self._memory, self._factor = mmap.mmap(fd, CLOCK_BYTES), 1

    def _begin(self, factor: int = 0, *, made_a_call: bool = False, is_importing: bool = False) -> None:
        # `pack_into` would first clear the memory, and a start time of 0 reads as a hang.
        self._memory[:] = _CLOCK.pack(time.monotonic(), factor, made_a_call, is_importing)

    def reset(self) -> None:
        self._factor = 1
        self._begin()

    def allow(self, factor: int) -> None:
        """From here on, a timed call may take this many times the timeout."""
        self._factor = factor

    def start_call(self) -> None:
        self._begin(self._factor, made_a_call=True)

    def end_call(self) -> None:
        self._begin(made_a_call=True)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        self._begin(is_importing=True)
        try:
            yield
        finally:
            self.reset()

    @property
    def in_call(self) -> bool:
        return bool(_CLOCK.unpack_from(self._memory)[1])

    @property
    def made_a_call(self) -> bool:
        return bool(_CLOCK.unpack_from(self._memory)[2])

    @property
    def is_importing(self) -> bool:
        return bool(_CLOCK.unpack_from(self._memory)[3])

    def overrun(self, timeout: float, imports: float, own_work: float) -> float | None:
        """Returns the seconds allowed if they have passed: for a timed call, for imports, or for the work between."""
        since, factor, _, is_importing = state = _CLOCK.unpack_from(self._memory)
        allowed = imports if is_importing else own_work
        if factor:
            allowed = timeout * factor
        if time.monotonic() - since <= allowed:
            return None
        time.sleep(0.01)  # It may have been read halfway through a write.
        return allowed if _CLOCK.unpack_from(self._memory) == state else None

    def close(self) -> None:
        self._memory.close()


class Channel:
    """The worker's side. A request may have several parts, each with its own time limit, log and reply."""

    def __init__(self, clock: Clock, early_replies_fd: int) -> None:
        self.clock, self._parent = clock, ParentState()
        self._early_replies, self._log = early_replies_fd, os.dup(sys.stderr.fileno())

    def follow_parent(self, state: ParentState) -> None:
        """Applies only the variables that changed in the parent, so that those a module set for itself stay."""
        for name in self._parent.environ.keys() - state.environ.keys():
            os.environ.pop(name, None)
        os.environ.update(dict(state.environ.items() - self._parent.environ.items()))
        self._parent = state

    def begin_part(self) -> None:
        self.clock.reset()
        os.ftruncate(self._log, 0)
        os.chdir(self._parent.folder)  # The last part may have left it.
        sys.path[:0] = [entry for entry in self._parent.path if entry not in sys.path]
        if self._parent.folder not in sys.path:
            sys.path.insert(0, self._parent.folder)

    def reply_early(self, line: bytes) -> None:
        """Writes one part's reply. The parent reads it after the last part's, or after the worker's death."""
        os.write(self._early_replies, line)


def serve(connection: Connection, channel: Channel, handler: Callable[[Request[Any], Channel], object]) -> None:
    """Answers each request with one reply, until the parent closes the connection."""
    with contextlib.suppress(EOFError):
        while True:
            parent_state, request = connection.recv()
            try:
                if parent_state:
                    channel.follow_parent(parent_state)
                channel.begin_part()
                reply = handler(request, channel)
            except HarnessError as error:
                reply = error
            except Exception:
                reply = HarnessFault(traceback.format_exc())
            connection.send(reply)


def append_only_file() -> IO[bytes]:
    """Returns a temporary file with O_APPEND set, so that writes go to its end even after it is truncated."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  The caller closes it.
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def whole_lines(fd: int) -> bytes:
    lines = os.pread(fd, os.fstat(fd).st_size, 0)
    return lines[: lines.rfind(b"\n") + 1]


def trim_log(fd: int) -> None:
    if (size := os.fstat(fd).st_size) > _MAX_LOG_BYTES:
        tail = os.pread(fd, _READ_BYTES, size - _READ_BYTES)
        os.ftruncate(fd, 0)
        os.write(fd, tail)


def log_tail(fd: int) -> str:
    text = os.pread(fd, _READ_BYTES, max(0, os.fstat(fd).st_size - _READ_BYTES))
    return _DUMP_NOISE.sub(b"", text)[-_TAIL_BYTES:].decode(errors="replace").strip()
