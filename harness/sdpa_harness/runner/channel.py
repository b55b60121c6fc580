"""Defines what a parent sends to its worker: a typed request, and the surroundings in which to answer it.

Tells a parent what its worker is doing, and since when. It is shared memory, as messages would cost too much.

Manages files that a worker writes and its parent reads later. They outlive a crash, and a write wakes nobody.

Runs the loop inside a worker, which answers each request with one reply.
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


class Request(Generic[Reply]):
    """The base of all requests. Its type parameter is the type of the reply."""


@dataclass(frozen=True)
class Surroundings:
    """The import path, working directory and environment variables that a worker takes over from its parent."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def adopt(self, earlier: "Surroundings") -> None:
        """Applies only the variables that changed in the parent, so that those a module set for itself stay."""
        self.enter_folder()
        for name in earlier.environ.keys() - self.environ.keys():
            os.environ.pop(name, None)
        os.environ.update(dict(self.environ.items() - earlier.environ.items()))

    def enter_folder(self) -> None:
        os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.path if entry not in sys.path]
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)


# The fields are an activity's start, its multiple of the timeout (0 outside a call), made_a_call and is_importing.
_STATE = struct.Struct("dddd")
BYTES = _STATE.size


class Clock:
    def __init__(self, fd: int) -> None:
        self._memory, self._factor = mmap.mmap(fd, BYTES), 1

    def reset(self) -> None:
        self._factor = 1
        _STATE.pack_into(self._memory, 0, time.monotonic(), 0, 0, 0)

    def allow(self, factor: int) -> None:
        """From here on, a timed call may take this many times the timeout."""
        self._factor = factor

    def start_call(self) -> None:
        _STATE.pack_into(self._memory, 0, time.monotonic(), self._factor, 1, 0)

    def end_call(self) -> None:
        _STATE.pack_into(self._memory, 0, time.monotonic(), 0, 1, 0)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        _STATE.pack_into(self._memory, 0, time.monotonic(), 0, 0, 1)
        try:
            yield
        finally:
            self.reset()

    @property
    def in_call(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[1])

    @property
    def made_a_call(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[2])

    @property
    def is_importing(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[3])

    def overrun(self, timeout: float, imports: float, own_work: float) -> float | None:
        """Returns the seconds allowed if they have passed: for a timed call, for imports, or for the work between."""
        since, factor, _, importing = state = _STATE.unpack_from(self._memory)
        allowed = timeout * factor if factor else imports if importing else own_work
        if time.monotonic() - since <= allowed:
            return None
        time.sleep(0.01)  # It may have been read halfway through a write.
        return allowed if _STATE.unpack_from(self._memory) == state else None

    def close(self) -> None:
        self._memory.close()


LOG_BYTES = 2000
_READ_BYTES = 2**16
_MAX_LOG_BYTES = 2**22
# This matches the end of Python's dump after a crash, which would crowd out the frames of the code under test.
_DUMP_NOISE = re.compile(
    rb'^(Extension modules: .*|  File "(.*sdpa_harness/(workers|runner|checks)/\w+\.py|<string>)", line \d+ in .*)\n?',
    re.MULTILINE,
)


def new_file() -> IO[bytes]:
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
    return _DUMP_NOISE.sub(b"", text)[-LOG_BYTES:].decode(errors="replace").strip()


class Channel:
    """How a worker keeps its parent informed while it answers a request that has several parts."""

    def __init__(self, clock: Clock, spool_fd: int) -> None:
        self.clock, self.surroundings = clock, Surroundings()
        self._spool, self._log = spool_fd, os.dup(sys.stderr.fileno())

    def begin_part(self) -> None:
        self.clock.reset()
        os.ftruncate(self._log, 0)
        self.surroundings.enter_folder()  # The last part may have left it.

    def put(self, line: bytes) -> None:
        """Spools a line, which the parent reads after the reply or after the worker's death."""
        os.write(self._spool, line)


Handler = Callable[[Request[Any], Channel], object]


def serve(connection: Connection, channel: Channel, handler: Handler) -> None:
    with contextlib.suppress(EOFError):
        while True:
            surroundings, request = connection.recv()
            try:
                if surroundings:
                    surroundings.adopt(channel.surroundings)
                    channel.surroundings = surroundings
                channel.begin_part()
                reply = handler(request, channel)
            except HarnessError as error:
                reply = error
            except Exception:
                reply = HarnessFault(traceback.format_exc())
            connection.send(reply)
