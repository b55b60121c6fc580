"""Tells a worker's parent whether a kernel is running, in shared memory: a message for each call costs too much."""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator

from sdpa_harness.runner.messages import KERNEL_STARTED, MoreTime

_STATE = struct.Struct("dddd")  # since when; a kernel's time factor, or 0; whether one has run; whether it is importing
BYTES = _STATE.size


class Clock:
    def __init__(self, fd: int) -> None:
        self._memory, self._factor = mmap.mmap(fd, BYTES), 1

    def reset(self) -> None:
        self._factor = 1
        _STATE.pack_into(self._memory, 0, time.monotonic(), 0, 0, 0)

    def notify(self, event: object) -> None:
        if isinstance(event, MoreTime):
            self._factor = event.factor
        else:
            _STATE.pack_into(self._memory, 0, time.monotonic(), self._factor * (event == KERNEL_STARTED), 1, 0)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        _STATE.pack_into(self._memory, 0, time.monotonic(), 0, 0, 1)
        try:
            yield
        finally:
            self.reset()

    @property
    def in_kernel(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[1])

    @property
    def kernel_ran(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[2])

    @property
    def is_importing(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[3])

    def overrun(self, timeout: float, imports: float, own_work: float) -> float | None:
        """The seconds allowed, if they have passed: for a kernel's call, for imports, or for the work in between."""
        since, factor, _, importing = state = _STATE.unpack_from(self._memory)
        allowed = timeout * factor if factor else imports if importing else own_work
        if time.monotonic() - since <= allowed:
            return None
        time.sleep(0.01)  # it may have been read halfway through a write
        return allowed if _STATE.unpack_from(self._memory) == state else None

    def close(self) -> None:
        self._memory.close()
