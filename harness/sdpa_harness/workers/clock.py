"""Tells a parent what its worker is doing, and since when. It is shared memory, as messages would cost too much."""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator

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
