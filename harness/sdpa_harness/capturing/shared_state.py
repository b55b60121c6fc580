"""Keeps other threads from the random generators and torch's kernel switches, while one thread needs them unchanged."""

import contextlib
from collections.abc import Iterator

from sdpa_harness.capturing.dispatch import lock_for_forks

_PATIENCE_SECONDS = 0.5


class SharedState:
    def __init__(self) -> None:
        self._lock = lock_for_forks()
        self._in_programs_kernel: list[None] = []  # This has an entry for each such call that is running.
        self.intrusions = 0  # So many times, a thread has gone ahead without the lock.

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        while not (is_held := self._lock.acquire(timeout=_PATIENCE_SECONDS)):
            if self._in_programs_kernel:  # That kernel may be waiting for this very thread.
                self.intrusions += 1
                break
        try:
            yield
        finally:
            if is_held:
                self._lock.release()

    @contextlib.contextmanager
    def in_programs_kernel(self) -> Iterator[None]:
        self._in_programs_kernel.append(None)
        try:
            yield
        finally:
            self._in_programs_kernel.pop()
