"""Writes a program's distinct calls to a capture, within its limits."""

import os
import threading
import zlib
from pathlib import Path

import safetensors.torch
import torch

from sdpa_cases import captured
from sdpa_cases.captured import Line
from sdpa_harness.capturing import files
from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.live_check import nonfinite_input

MAX_CASES = 5000


class Writer:
    def __init__(self, path: Path, values: bool) -> None:
        self._path, self.stores_values, self._lock = path, values, threading.RLock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]
        self._modules: dict[str, set[str]] = {}  # These modules made each case.
        self._patterns: set[bytes] = set()
        self._notes: set[tuple[str, str]] = set()
        self._bytes = self._values_bytes = 0

    def record(self, module: str, described: Described, wrong: list[str] | None = None, backend: str = "") -> None:
        """`backend` is the one that would replay a wrong call."""
        case_id, pattern = described.case.id, described.pattern
        with self._lock:
            if not wrong and module in self._modules.get(case_id, ()):
                return
            full = len(self._modules) >= MAX_CASES or self._bytes > captured.MAX_FILE_BYTES // 2
            if not wrong and full and case_id not in self._modules:
                self.note(
                    "", f"later calls not recorded: a capture holds at most {MAX_CASES:,} distinct ones, in 128 MB"
                )
                return
            self._modules.setdefault(case_id, set()).add(module)
            line = Line(module=module, case=case_id, note=described.note, wrong=wrong or [], backend=backend)
            line.data = self._stored(module, described) if self.stores_values and described.values else None
            if pattern is not None and (name := captured.digest(pattern).encode()) not in self._patterns:
                self._patterns.add(name)
                line.pattern = zlib.compress(pattern)
            self._bytes += files.append(self._path, line)

    def note(self, module: str, note: str) -> None:
        if (module, note) not in self._notes and len(self._notes) < MAX_CASES:
            self._notes.add((module, note))
            files.append(self._path, Line(module=module, note=note))

    def _stored(self, module: str, described: Described) -> str | None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in described.values.values())
        if self._values_bytes + size > captured.MAX_VALUES_BYTES or described.case.problem.huge:
            self.note("", f"some values not stored: the limit is {captured.MAX_VALUES_BYTES // 2**30} GB")
            return None
        if name := nonfinite_input(described.values):
            self.note(module, f"values not stored: {name} holds NaN or infinity")
            return None
        self._values_bytes += size
        copies = {
            name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each)
            for name, each in described.values.items()
        }
        return files.store_values(self._path, safetensors.torch.save(copies))
