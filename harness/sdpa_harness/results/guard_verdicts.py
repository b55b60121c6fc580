"""Decides whether a guard is needed, from the pairs of checks with it off and on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sdpa_harness.results.records import EXECUTED, FAILURES, Cost, Result, Run, family_of


class Purpose(NamedTuple):
    """The kernel that a guard was written for."""

    description: str
    family: str  # This is a family of platforms, such as rocm.
    kernel: str | None = None


_PURPOSES = {
    "contiguous-qkv": Purpose("ROCm's efficient kernel", "rocm", "efficient"),
    "expand-mask": Purpose("Ascend's kernel", "npu"),
}


@dataclass
class GuardVerdict:
    guard: str
    backend: str
    pairs: int = 0
    mends: int = 0
    fails_to_mend: int = 0
    breaks: int = 0
    moves: int = 0  # This counts calls moved to another kernel, or onto one that had declined them.
    costs: list[Cost] = field(default_factory=list)

    def add(self, off: Result, on: Result) -> None:
        if "out_of_memory" in (off.status, on.status) or (off.status not in EXECUTED and on.status not in EXECUTED):
            return
        if not (_stands_alone(off) and _stands_alone(on)):
            return
        self.pairs += 1
        self.costs += [on.cost] if on.cost else []
        self.moves += off.kernel != on.kernel
        if off.status in FAILURES:
            self.mends += on.status == "pass"
            self.fails_to_mend += on.status != "pass"
        else:
            self.breaks += on.status != "pass"

    @property
    def word(self) -> str:
        if not self.pairs:
            return "untested"
        if self.breaks:
            return "mixed" if self.mends else "harmful"
        if self.mends:
            return "needed"
        return "ineffective" if self.fails_to_mend else "not needed"


def _stands_alone(result: Result) -> bool:
    """Returns False for a failure that this case does not repeat by itself, which a guard can only seem to mend."""
    elsewhere = result.reproducer not in (None, result.case)
    return not (elsewhere or any(each.kind in ("not_reproduced", "outside_kernel") for each in result.findings))


def untested_purposes(run: Run) -> dict[str, str]:
    """Maps each built-in guard that the run did not try on the kernel it was written for to that kernel's name."""
    family = family_of(run.header.environment.platform)
    tried = {
        (part, kernel)
        for result in (run.results if any(each.family == family for each in _PURPOSES.values()) else ())
        if result.guard and result.status in EXECUTED
        for part in result.guard.split("+")
        for kernel in (result.kernel, None)
    }
    return {
        guard: purpose.description
        for guard, purpose in _PURPOSES.items()
        if purpose.family != family or (guard, purpose.kernel) not in tried
    }


def guard_verdicts(run: Run) -> list[GuardVerdict]:
    unguarded = {(result.case, result.backend): result for result in run.results if result.guard is None}
    guards = dict.fromkeys([*run.header.guards, *(result.guard for result in run.results if result.guard)])
    backends = sorted({result.backend for result in run.results})
    verdicts = {(guard, backend): GuardVerdict(guard, backend) for guard in guards for backend in backends}
    for on in run.results:
        if on.guard and (off := unguarded.get((on.case, on.backend))):
            verdicts[on.guard, on.backend].add(off, on)
    return list(verdicts.values())
