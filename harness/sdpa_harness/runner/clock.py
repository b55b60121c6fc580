"""Tells a worker's parent whether a kernel is running, in shared memory: a message for each call costs too much."""

import mmap
import struct
import time

from sdpa_harness.runner.messages import KERNEL_STARTED, MoreTime

_STATE = struct.Struct("ddd")
BYTES = _STATE.size


class Clock:
    def __init__(self, fd: int) -> None:
        self._memory, self._factor = mmap.mmap(fd, BYTES), 1

    def reset(self) -> None:
        self._factor = 1
        _STATE.pack_into(self._memory, 0, 0, 0, 0)

    def notify(self, event: object) -> None:
        if isinstance(event, MoreTime):
            self._factor = event.factor
        else:
            _STATE.pack_into(self._memory, 0, time.monotonic(), self._factor * (event == KERNEL_STARTED), 1)

    @property
    def kernel_ran(self) -> bool:
        return bool(_STATE.unpack_from(self._memory)[2])

    def overrun(self, asked: float, timeout: float, own_work: float) -> float | None:
        """The seconds allowed, if they have passed: since the kernel started, or else since it last returned."""
        since, factor, _ = state = _STATE.unpack_from(self._memory)
        allowed = timeout * factor if factor else own_work
        if time.monotonic() - max(since, asked) <= allowed:
            return None
        time.sleep(0.01)  # it may have been read halfway through a write
        return allowed if _STATE.unpack_from(self._memory) == state else None

    def close(self) -> None:
        self._memory.close()
