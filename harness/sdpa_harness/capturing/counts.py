"""Counts calls in files that are mapped into memory, so that the counts outlive a process however it ends."""

import contextlib
import json
import mmap
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files

RIGHT, WRONG, BACKWARD = "right", "wrong", "backward"  # Any other outcome is the reason why a call was not judged.

_SLOTS = 2**16

Key = tuple[str, str, str]  # It holds the module, the kernel and the outcome.


class Tally:
    """Each process has a file of counts, and beside it a file with a line that names each count."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process, self._lock = folder, 0, threading.Lock()

    def add(self, key: Key, calls: int = 1) -> None:
        if self._process != os.getpid():  # A forked child starts its own files.
            self._start()
        with self._lock:
            if key not in self._slots and len(self._slots) >= _SLOTS // 2:
                key = ("other modules", *key[1:])
            if key not in self._slots:
                self._slots[key] = len(self._slots)
                self._keys.write(json.dumps(key).encode() + b"\n")
            self._counts[self._slots[key]] += calls

    def _start(self) -> None:
        # A process may outlive its capture, whose folder is then gone.
        folder, is_read = (self._folder, True) if self._folder.is_dir() else (None, False)
        with tempfile.NamedTemporaryFile(suffix=".counts", dir=folder, delete=not is_read) as file:
            file.truncate(8 * _SLOTS)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        keys = Path(file.name).with_suffix(".keys") if is_read else Path(os.devnull)
        self._keys = keys.open("wb", buffering=0)
        self._slots: dict[Key, int] = {}
        self._process, self._lock = os.getpid(), threading.Lock()


@dataclass
class Counting:
    folder: Path
    lines: list[Line] = field(default_factory=list)  # They are filled in when the counting ends.


@contextlib.contextmanager
def counting(capture: Path) -> Iterator[Counting]:
    """Provides a folder for the tallies of all processes, and adds their counts to the capture at the end."""
    with tempfile.TemporaryDirectory(prefix="sdpa-harness-", ignore_cleanup_errors=True) as folder:
        counts = Counting(Path(folder))
        try:
            yield counts
        finally:
            counts.lines = _counted_lines(counts.folder)
            for line in counts.lines if capture.exists() else ():
                files.append(capture, line)


def _counted_lines(folder: Path) -> list[Line]:
    total = Counter[Key]()
    for keys in sorted(folder.glob("*.keys"), key=os.path.getmtime):
        counts = memoryview(keys.with_suffix(".counts").read_bytes()).cast("q")
        for line, calls in zip(keys.read_bytes().splitlines(), counts, strict=False):
            total[tuple(json.loads(line))] += calls
    return [_line(*key, calls) for key, calls in total.items() if calls]


def _line(module: str, kernel: str, outcome: str, calls: int) -> Line:
    if outcome == BACKWARD:
        return Line(module=module, kernel=kernel, backwards=calls)
    if outcome in (RIGHT, WRONG):
        return Line(module=module, kernel=kernel, calls=calls, judged=calls, failed=calls * (outcome == WRONG))
    return Line(module=module, kernel=kernel, calls=calls, unjudged=outcome)
