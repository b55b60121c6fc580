"""Counts a program's attention calls by module, kernel and outcome, and sums the counts up.

The counters are in files, so they outlive a process however it ends. This module does not import torch.
"""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files

RIGHT, WRONG, BACKWARD = "right", "wrong", "backward"  # Any other outcome is the reason why a call was not judged.
_Key = tuple[str, str, str]  # A module, a kernel and an outcome.


class CallCounter:
    """Keeps a file for each process, with a line for each counter: its value, in a fixed width, and then its key."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, 0

    def add(self, module: str, kernel: str, outcome: str, calls: int = 1) -> None:
        if self._process != os.getpid():  # A forked child starts its own file.
            self._open_file()
        key = (module, kernel, outcome)
        with self._lock:
            if key not in self._offsets:
                self._offsets[key] = self._file.tell()
                self._file.write(b"%20d %b\n" % (0, json.dumps(key).encode()))
            self._counts[key] += calls
            os.pwrite(self._file.fileno(), b"%20d" % self._counts[key], self._offsets[key])

    def _open_file(self) -> None:
        # A process may outlive its capture. The folder is gone then, and nobody will read the counts.
        path = self._folder / f"{time.time_ns()}-{os.getpid()}" if self._folder.is_dir() else Path(os.devnull)
        self._file, self._counts, self._offsets = path.open("wb", buffering=0), Counter[_Key](), dict[_Key, int]()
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
    total = Counter[_Key]()
    for file in sorted(folder.iterdir()):
        for line in file.read_text().splitlines():
            count, key = line.split(maxsplit=1)
            total[tuple(json.loads(key))] += int(count)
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
