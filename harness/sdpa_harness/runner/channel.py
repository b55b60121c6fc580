"""Holds what a worker process shares with its parent: a clock, a log, and the finished results of a batch.

All are kept in shared memory or in files, so they outlive a crash of the worker, and a write does not wake the parent.
"""

import contextlib
import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

Reply = TypeVar("Reply")
_CLOCK = struct.Struct("dd??")
CLOCK_BYTES = _CLOCK.size


@dataclass(frozen=True)
class ParentState:
    """The import path, working directory and environment variables that a worker takes over from its parent."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class Activity(NamedTuple):
    since: float
    timeouts: float  # A kernel's call may take this many times the timeout. The value is 0 outside such a call.
    made_a_call: bool
    is_importing: bool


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

    def read(self) -> Activity:
        return Activity(*_CLOCK.unpack_from(self._memory))

    def overrun(self, timeout: float, imports: float, own_work: float) -> float | None:
        """Returns the limit that was exceeded, or None. The limits are for a kernel's call, imports, and other work."""
        activity = self.read()
        allowed = imports if activity.is_importing else own_work
        if activity.timeouts:
            allowed = timeout * activity.timeouts
        if time.monotonic() - activity.since <= allowed:
            return None
        time.sleep(0.01)  # Read again, since the worker may have been halfway through a write.
        return allowed if self.read() == activity else None


class Channel:
    """The worker's side. Each part of a request, such as a check of a batch, has its own time limit, log and reply."""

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
        os.chdir(self._parent.folder)  # The previous part may have changed directory.
        sys.path[:0] = [entry for entry in self._parent.path if entry not in sys.path]
        if self._parent.folder not in sys.path:
            sys.path.insert(0, self._parent.folder)

    def reply_early(self, line: bytes) -> None:
        """Writes one part's reply. The parent reads it when the whole request ends, or the worker dies."""
        os.write(self._early_replies, line)
