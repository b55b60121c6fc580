"""Counts a program's attention calls by module, kernel and outcome, and sums the counts up.

The counters are in memory-mapped files, so they outlive a process however it ends. This module does not import torch.
"""

import contextlib
import json
import mmap
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files

RIGHT, WRONG, BACKWARD = "right", "wrong", "backward"  # Any other outcome is the reason why a call was not judged.

_SLOTS = 2**16


class CallCounter:
    """Each process has a file of 64-bit counters, and beside it a file with a line that names each counter."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, 0

    def add(self, module: str, kernel: str, outcome: str, calls: int = 1) -> None:
        if self._process != os.getpid():  # A forked child starts its own files.
            self._open_files()
        key = (module, kernel, outcome)
        with self._lock:
            if key not in self._slots and len(self._slots) >= _SLOTS // 2:
                key = ("other modules", kernel, outcome)
            if key not in self._slots:
                self._slots[key] = len(self._slots)
                self._keys.write(json.dumps(key).encode() + b"\n")
            self._counts[self._slots[key]] += calls

    def _open_files(self) -> None:
        # A process may outlive its capture. The folder is gone then, and nobody will read the counts.
        folder = self._folder if self._folder.is_dir() else None
        with tempfile.NamedTemporaryFile(suffix=".counts", dir=folder, delete=not folder) as file:
            file.truncate(8 * _SLOTS)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        keys = Path(file.name).with_suffix(".keys") if folder else Path(os.devnull)
        self._keys = keys.open("wb", buffering=0)
        self._slots: dict[tuple[str, str, str], int] = {}
        self._lock, self._process = threading.Lock(), os.getpid()


@contextlib.contextmanager
def counting(capture: Path) -> Iterator[tuple[Path, list[Line]]]:
    """Yields a folder for all processes' counters, and a list. At the end, the list and the capture get their sums."""
    with tempfile.TemporaryDirectory(prefix="sdpa-harness-", ignore_cleanup_errors=True) as folder:
        lines: list[Line] = []
        try:
            yield Path(folder), lines
        finally:
            lines += _read_counters(Path(folder))
            if capture.exists():
                for line in lines:
                    files.append(capture, line)


def _read_counters(folder: Path) -> Iterator[Line]:
    total = Counter[tuple[str, str, str]]()
    for keys in sorted(folder.glob("*.keys"), key=os.path.getmtime):
        counts = memoryview(keys.with_suffix(".counts").read_bytes()).cast("q")
        for key, calls in zip(keys.read_bytes().splitlines(), counts, strict=False):
            total[tuple(json.loads(key))] += calls
    for (module, kernel, outcome), calls in (+total).items():
        if outcome == BACKWARD:
            yield Line(module=module, kernel=kernel, backwards=calls)
        elif outcome in (RIGHT, WRONG):
            yield Line(module=module, kernel=kernel, calls=calls, judged=calls, failed=calls if outcome == WRONG else 0)
        else:
            yield Line(module=module, kernel=kernel, calls=calls, unjudged=outcome)


class Totals:
    """Sums up the counts in a capture's lines."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.seen, self.judged = sum(line.calls for line in lines), sum(line.judged for line in lines)
        self.failed, self.backwards = sum(line.failed for line in lines), sum(line.backwards for line in lines)
        self.reasons, self.kernels = Counter[str](), Counter[str]()
        for line in lines:
            self.reasons[line.unjudged] += line.calls - line.judged
            self.kernels[line.kernel] += line.calls

    def __str__(self) -> str:
        text = f"calls seen: {self.seen:,}; judged: {self.judged:,}"
        if self.failed:
            text += f", and {self.failed:,} {'is' if self.failed == 1 else 'are'} wrong"
        elif self.judged:
            text += ", and none is wrong"
        if self.backwards:
            text += f"; backwards judged: {self.backwards:,}"
        text += f"; not judged: {self.seen - self.judged:,}"
        reasons = "; ".join(f"{calls:,} because {reason}" for reason, calls in (+self.reasons).most_common())
        return f"{text} ({reasons})" if reasons else text


def wrong_layers(lines: Sequence[Line]) -> list[tuple[str, str, str, str]]:
    """Returns each layer with a wrong call: its name, its wrong and its judged calls, and its first finding."""
    rows = {}
    for line in lines:
        if line.wrong and line.module not in rows:
            totals = Totals([each for each in lines if each.module == line.module])
            rows[line.module] = (line.module, f"{totals.failed:,}", f"{totals.judged:,}", line.wrong[0])
    return list(rows.values())
