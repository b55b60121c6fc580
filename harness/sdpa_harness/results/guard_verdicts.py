"""Whether a guard is needed, from the pairs of checks with it off and on."""

from dataclasses import dataclass, field

from sdpa_harness.results.records import EXECUTED, FAILURES, Cost, Result, Run


@dataclass
class GuardVerdict:
    guard: str
    backend: str
    pairs: int = 0
    mends: int = 0
    fails_to_mend: int = 0
    breaks: int = 0
    moves: int = 0  # to another kernel, or onto one that had declined
    costs: list[Cost] = field(default_factory=list)

    def add(self, off: Result, on: Result) -> None:
        if "out_of_memory" in (off.status, on.status) or (off.status not in EXECUTED and on.status not in EXECUTED):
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


def guard_verdicts(run: Run) -> list[GuardVerdict]:
    unguarded = {(result.case, result.backend): result for result in run.results if result.guard is None}
    guards = dict.fromkeys([*run.header.guards, *(result.guard for result in run.results if result.guard)])
    backends = sorted({result.backend for result in run.results})
    verdicts = {(guard, backend): GuardVerdict(guard, backend) for guard in guards for backend in backends}
    for on in run.results:
        if on.guard and (off := unguarded.get((on.case, on.backend))):
            verdicts[on.guard, on.backend].add(off, on)
    return list(verdicts.values())
