"""Chooses which of a process's calls go into its capture: each distinct one, but few of a decode loop's lengths."""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import safetensors.torch

from sdpa_cases import captured
from sdpa_cases.captured import Line
from sdpa_harness.capturing import masks
from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.dispatch import lock_for_forks
from sdpa_harness.capturing.files import Draft
from sdpa_harness.capturing.live_check import nonfinite_input

MAX_CASES = 5000
_MAX_STEP = 16  # Speculative decoding accepts several tokens in a step.
_UNFOLDED_STEPS = 8  # Random lengths do not grow by small steps so many times in a row.
# Tiles have 16, 32, 64 or more keys. These are the ends of the first eight tiles of each size.
_TILE_EDGES = sorted({tiles * 16 << doublings for tiles in range(1, 9) for doublings in range(28)})
_lock = lock_for_forks()


@dataclass
class _Run:
    """A module's calls that differ only in their lengths."""

    position: tuple[int, int]  # These are the latest call's last visible key, and where its K starts in a cache.
    steps: int = 0
    is_folding: bool = False  # The latest call was left out.
    longest: tuple[tuple[int, int], Line] | None = None  # Of the calls that were left out, this one came furthest.

    def folds(self, position: tuple[int, int]) -> bool:
        previous, self.position = self.position, position
        if previous == position:  # A module may run twice in a step, as with classifier-free guidance.
            return self.is_folding
        before, now = next(pair for pair in zip(previous, position, strict=True) if pair[0] != pair[1])
        is_step = 0 < now - before <= _MAX_STEP
        if self.steps < _UNFOLDED_STEPS:
            self.steps = self.steps + 1 if is_step else 0
            return False
        self.is_folding = is_step and not any(before <= edge <= now + 1 for edge in _TILE_EDGES)
        return self.is_folding


class CaptureWriter:
    """Appends each module's distinct calls to a capture, within the capture's size limits."""

    def __init__(self, draft: Draft, stores_values: bool) -> None:
        self._draft, self.stores_values = draft, stores_values
        self._modules_by_case: dict[str, set[str]] = {}
        self._runs: dict[Hashable, _Run] = {}
        self._patterns: set[str] = set()
        self._notes: set[tuple[str, str]] = set()
        self._bytes = self._values_bytes = 0

    def fold(self, module: str, described: Described, real_pattern: bytes | None) -> bool:
        """Returns whether a forward is left out as one more step of a loop. `finish` adds the longest of those."""
        case, k = described.case, described.values["k"]
        if case.problem.is_empty:
            return False
        length = case.problem.kv_len
        if real_pattern is not None and (shape := case.problem.shape("mask"))[-1] > 1:
            last_rows = masks.visible_keys(real_pattern, shape)[:, -1]  # A static cache grows in its mask.
            length -= int(last_rows[:, ::-1].any(0).argmax())
        position = length, int(k.storage_offset()) // max(k.stride(2), 1)
        # Explicit strides and a mask's pattern change with the lengths.
        layouts = tuple(name[0].isdigit() or name for name in vars(case.layouts).values())
        axes = tuple(each for name, each in vars(case.problem).items() if name not in ("q_len", "kv_len", "pattern"))
        family = (module, layouts, axes, case.problem.q_len == 1, case.problem.pattern.endswith(".0"))
        with _lock:
            if family not in self._runs and len(self._runs) < MAX_CASES:
                self._runs[family] = _Run(position)
            if not (run := self._runs.get(family)) or not run.folds(position):
                return False
            self.add_note("", "a loop's lengths are folded: its first, its longest and those at tiles' edges are kept")
            pattern = None if described.pattern is None else zlib.compress(described.pattern)
            line = Line(module=module, case=case.id, note=described.note, pattern=pattern)
            self._draft.set_latest(line)
            if not run.longest or position > run.longest[0]:
                run.longest = position, line
        return True

    def finish(self) -> None:
        with _lock:
            for _, line in (run.longest for run in self._runs.values() if run.longest):
                if line.module not in self._modules_by_case.get(str(line.case), ()):
                    self._draft.append(line)

    def add_call(self, module: str, described: Described, wrong: Sequence[str] = (), backend: str = "") -> bool:
        """Returns False if the capture is full. A wrong call is always written, with the backend that replays it."""
        case_id, pattern = described.case.id, described.pattern
        with _lock:
            if not wrong and module in self._modules_by_case.get(case_id, ()):
                return True
            is_full = len(self._modules_by_case) >= MAX_CASES or self._bytes > captured.MAX_FILE_BYTES // 2
            if not wrong and is_full and case_id not in self._modules_by_case:
                limit = f"a capture holds at most {MAX_CASES:,} distinct ones, in 128 MB"
                self.add_note("", f"later calls not recorded: {limit}")
                return False
            self._modules_by_case.setdefault(case_id, set()).add(module)
            line = Line(module=module, case=case_id, note=described.note, wrong=list(wrong), backend=backend)
            if self.stores_values and "q" in described.values:
                line.data = self._store_values(module, described)
            digest = "" if pattern is None else captured.digest(pattern)
            if pattern is not None and digest not in self._patterns:
                line.pattern = zlib.compress(pattern)
            if size := self._draft.append(line):
                self._bytes += size
                self._patterns.add(digest)
        return True

    def add_note(self, module: str, note: str) -> None:
        if (module, note) not in self._notes and len(self._notes) < MAX_CASES:
            self._notes.add((module, note))
            self._draft.append(Line(module=module, note=note))

    def add_unwatched(self, way: str) -> None:
        if ("", way) not in self._notes:
            self._notes.add(("", way))
            self._draft.append(Line(unwatched=way))

    def _store_values(self, module: str, described: Described) -> str | None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in described.values.values())
        if self._values_bytes + size > captured.MAX_VALUES_BYTES or described.case.problem.huge:
            self.add_note("", f"some values not stored: the limit is {captured.MAX_VALUES_BYTES // 2**30} GB")
            return None
        if name := nonfinite_input(described.values):
            self.add_note(module, f"values not stored: {name} holds NaN or infinity")
            return None
        if self._draft.loss:  # The program needs what room is left on the disk.
            return None
        self._values_bytes += size
        tensors = described.values.items()
        copies = {name: each.new_empty(each.shape, device="cpu").copy_(each) for name, each in tensors}
        return self._draft.store_values(safetensors.torch.save(copies))
