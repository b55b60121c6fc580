"""Decides whether a guard is needed, from the pairs of checks with it off and on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from sdpa_harness.results.failures import Failure, covers, failure_of
from sdpa_harness.results.records import EXECUTED, Cost, Result, Run, family_of


class Purpose(NamedTuple):
    """The kernel that a guard was written for."""

    description: str
    family: str  # This is a family of platforms, such as rocm.
    kernel: str | None = None
    backend: str | None = None  # This runs the same kernel's source, on any platform.


_PURPOSES = {
    "contiguous-qkv": Purpose("ROCm's efficient kernel", "rocm", "efficient", "aotriton"),
    "expand-mask": Purpose("Ascend's kernel", "npu"),
    "keep-saved-strides": Purpose("CUDA's efficient kernel", "cuda", "efficient"),
    "align-qkv": Purpose("CUDA's kernels", "cuda"),
}


@dataclass
class GuardVerdict:
    guard: str
    backend: str
    pairs: int = 0
    mends: list[str] = field(default_factory=list)  # These cases fail without the guard, and pass with it.
    enables: list[str] = field(default_factory=list)  # These are not executed without it, and pass with it.
    misses: int = 0
    breaks: int = 0
    moves: int = 0  # This counts calls moved to another kernel, or onto one that had declined them.
    passes: int = 0  # This many pairs are right with the guard and without it. Only they show that it is not needed.
    is_ineffective: bool = False  # It misses a failure that it may be meant for.
    is_in_doubt: bool = False  # A check that might have needed the guard gave no answer.
    costs: list[Cost] = field(default_factory=list)

    def add(self, off: Result, on: Result, elsewhere: Collection[Failure | None]) -> None:
        """`elsewhere` holds the backend's failures on cases that the guard does not alter."""
        if not (_stands_alone(off) and _stands_alone(on)):
            self.is_in_doubt = True
            return
        if off.status not in EXECUTED and on.status not in EXECUTED:
            self.is_in_doubt |= "out_of_memory" in (off.status, on.status)
            return
        self.pairs += 1
        self.costs += [on.cost] if on.cost else []
        self.moves += off.kernel != on.kernel
        may_worsen = ":" in self.guard or not on.known  # A built-in guard may only move a call to another known fault.
        if _is_right(on):
            self.passes += _is_right(off)
            if not _is_right(off):
                (self.mends if off.is_wrong else self.enables).append(on.case)
        elif _is_right(off) or not off.is_wrong or (may_worsen and on.is_wrong and not covers(off, on)):
            self.breaks += 1
        else:
            self.misses += 1
            # What a user's guard is meant for is not known, and neither is a call that it keeps from running.
            if ":" in self.guard or not on.is_wrong:
                self.is_ineffective = True
            elif not (off.known or off.is_lesser):
                self.is_in_doubt |= failure_of(off) in elsewhere
                self.is_ineffective |= failure_of(off) not in elsewhere

    @property
    def word(self) -> str:
        if not self.pairs:
            return "untested"
        if self.mends or self.enables:
            return "mixed" if self.breaks else "needed"
        if self.breaks:
            return "harmful"
        if self.is_ineffective or not self.passes:
            return "ineffective"
        return "inconclusive" if self.is_in_doubt else "not needed"


def _is_right(result: Result) -> bool:
    """A program's own values hold no NaN that a kernel could lose, so a lesser finding is no fault on a capture."""
    return result.status == "pass" or (result.captured is not None and result.is_lesser)


def _stands_alone(result: Result) -> bool:
    """Returns False for a failure that this case does not repeat by itself, which a guard can only seem to mend."""
    if result.reproducer not in (None, result.case):
        return False
    return not (result.findings and any(each.kind in ("not_reproduced", "outside_kernel") for each in result.findings))


def untested_purposes(run: Run) -> dict[str, str]:
    """Maps each built-in guard that the run did not try on the kernel it was written for to that kernel's name."""
    family = family_of(run.header.environment.platform)
    ran = {(each.guard, each.backend, each.kernel) for each in run.results if each.guard and each.status in EXECUTED}
    untested = {}
    for name, purpose in _PURPOSES.items():
        targets = [(backend, kernel) for guard, backend, kernel in ran if name in guard.split("+")]
        is_native = purpose.family == family and any(purpose.kernel in (None, kernel) for _, kernel in targets)
        if not is_native and all(backend != purpose.backend for backend, _ in targets):
            untested[name] = purpose.description
    return untested


def guard_verdicts(run: Run) -> list[GuardVerdict]:
    """Returns a verdict for each guard and backend. It holds for the run's platform and cases alone."""
    unguarded = {(result.case, result.backend): result for result in run.results if result.guard is None}
    guarded = [result for result in run.results if result.guard]
    guards = dict.fromkeys([*run.header.guards, *(result.guard or "" for result in guarded)])
    backends = sorted({result.backend for result in run.results})
    is_partial = not run.header.complete or run.header.shard not in (None, "1/1")
    verdicts = {
        (guard, backend): GuardVerdict(guard, backend, is_in_doubt=is_partial)
        for guard in guards
        for backend in backends
    }
    failures = {place: failure_of(result) for place, result in unguarded.items() if result.findings}
    altered = {on.key for on in guarded if (on.case, on.backend) in failures}
    elsewhere: dict[tuple[str, str], set[Failure | None]] = {key: set() for key in verdicts}
    for (case, backend), failure in failures.items():
        for guard in guards:
            if (case, backend, guard) not in altered:
                elsewhere[guard, backend].add(failure)
    for on in guarded:
        if off := unguarded.get((on.case, on.backend)):
            key = on.guard or "", on.backend
            verdicts[key].add(off, on, elsewhere[key])
    return list(verdicts.values())
