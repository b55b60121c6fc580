"""Decides whether a guard (a workaround that wraps SDPA) is needed, by comparing checks with the guard off and on."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from sdpa_harness.guard_specs import BUILT_IN_SPECS, specs_of
from sdpa_harness.results.failures import Failure, covers, failure_of
from sdpa_harness.results.records import EXECUTED, Cost, Result, Run, family_of


@dataclass
class GuardVerdict:
    guard: str
    backend: str
    pairs: int = 0  # A pair is one case checked with the guard off and on.
    fixes: list[str] = field(default_factory=list)  # These cases fail without the guard, and pass with it.
    enables: list[str] = field(default_factory=list)  # These cases run only with the guard, and then pass.
    misses: int = 0  # This many cases fail without the guard, and fail no worse with it.
    breaks: int = 0  # This many cases are worse with the guard.
    moves: int = 0  # This counts calls moved to another kernel, or onto a kernel that had declined them.
    passes: int = 0  # This many cases pass both ways. Only such cases show that the guard is not needed.
    changes: int = 0  # Of those, this many have other bits in their output with the guard.
    idle: int = 0  # The guard changed nothing in this many further cases, which are no pairs.
    has_nothing_to_alter: bool = False  # The backend ran, and the guard is known to alter none of the cases.
    is_ineffective: bool = False  # The guard leaves a failure unfixed that it may be meant for.
    is_in_doubt: bool = False  # A check that might have needed the guard gave no answer.
    costs: list[Cost] = field(default_factory=list)

    def add(self, off: Result, on: Result, other_failures: Collection[Failure | None]) -> None:
        """Counts a pair. `other_failures` are the backend's failures on cases that the guard does not alter."""
        if not (is_reproducible(off) and is_reproducible(on)):
            self.is_in_doubt = True
            return
        if off.status not in EXECUTED and on.status not in EXECUTED:
            self.is_in_doubt |= "out_of_memory" in (off.status, on.status)
            return
        if is_idle(off, on):
            self.idle += 1
            self.is_in_doubt |= not _is_right(off)  # The guard may be meant for this failure, and have missed the call.
            return
        self.pairs += 1
        self.moves += (off.kernel, off.on_math) != (on.kernel, on.on_math)
        if on.cost:
            self.costs.append(on.cost)
        is_users_code = any(spec.is_users_code for spec in specs_of(self.guard))
        may_worsen = is_users_code or not on.known  # A built-in guard may move a call to another known issue.
        if _is_right(on) and _is_right(off) and not _accepts_more_calls(off, on):
            self.passes += 1
            self.changes += None not in (off.digest, on.digest) and off.digest != on.digest
        elif _is_right(on):
            (self.fixes if off.is_wrong else self.enables).append(on.case)
        elif _is_right(off) or not off.is_wrong or (may_worsen and on.is_wrong and not covers(off, on)):
            self.breaks += 1
        else:
            self.misses += 1
            # A user's guard may be meant for any failure. A guard that keeps the call from running has fixed nothing.
            if is_users_code or not on.is_wrong:
                self.is_ineffective = True
            elif not (off.known or off.is_less_severe):
                self.is_in_doubt |= failure_of(off) in other_failures
                self.is_ineffective |= failure_of(off) not in other_failures

    @property
    def word(self) -> str:
        if not self.pairs:
            return "idle" if self.idle or self.has_nothing_to_alter else "untested"
        if self.fixes or self.enables:
            return "mixed" if self.breaks else "needed"
        if self.breaks:
            return "harmful"
        if self.is_ineffective or not self.passes:
            return "ineffective"
        return "inconclusive" if self.is_in_doubt else "not needed"


def is_idle(off: Result, on: Result) -> bool:
    """A guard that leaves the arguments alone may still act by torch's switches, which shows only in the result."""
    return on.idle and all(
        getattr(off, name) == getattr(on, name) for name in ("status", "kernel", "on_math", "digest")
    )


def _accepts_more_calls(off: Result, on: Result) -> bool:
    return bool(off.model and on.model and on.model.declined < off.model.declined and on.model.calls > off.model.calls)


def _is_right(result: Result) -> bool:
    """Accepts less severe findings on a call captured from a program, whose inputs hold no NaN for a kernel to lose."""
    return result.status == "pass" or (result.captured is not None and result.is_less_severe)


def is_reproducible(result: Result) -> bool:
    """Returns False for a failure that does not recur when the case runs alone. A guard could only seem to fix it."""
    if result.reproducer not in (None, result.case):
        return False
    return not any(each.kind in ("not_reproduced", "outside_kernel") for each in result.findings)


def untested_target_kernels(run: Run) -> dict[str, str]:
    """Maps a built-in guard to the kernel that it was written for, if the run never tried the two together."""
    family = family_of(run.header.environment.platform)
    ran = {(each.guard, each.backend, each.kernel) for each in run.results if each.guard and each.status in EXECUTED}
    untested = {}
    for spec in BUILT_IN_SPECS.values():
        if wanted := spec.meant_for:
            tried = [(backend, kernel) for guard, backend, kernel in ran if spec in specs_of(guard)]
            ran_natively = wanted.family == family and any(wanted.name in (None, kernel) for _, kernel in tried)
            if not ran_natively and all(backend != wanted.backend for backend, _ in tried):
                untested[spec.name] = wanted.description
    return untested


def guard_verdicts(run: Run) -> list[GuardVerdict]:
    """Returns a verdict for each guard and backend. It holds for the run's platform and cases alone."""
    by_case: dict[tuple[str | None, str], dict[str, Result]] = defaultdict(dict)
    for result in run.results:
        by_case[result.guard, result.backend][result.case] = result
    guards = dict.fromkeys([*run.header.guards, *(guard for guard, _ in by_case if guard)])
    is_partial = not run.header.complete or run.header.shard not in (None, "1/1")
    failures = {each.key: failure_of(each) for each in run.results if each.findings and each.guard is None}
    verdicts = []
    for guard, backend in itertools.product(guards, sorted({backend for _, backend in by_case})):
        verdict = GuardVerdict(guard, backend, is_in_doubt=is_partial)
        off, on = by_case[None, backend], by_case[guard, backend]
        other_failures = {each for key, each in failures.items() if key.backend == backend and key.case not in on}
        if guard in run.header.idle_guards and not on:
            verdict.has_nothing_to_alter = any(each.status in EXECUTED for each in off.values())
        for case in on:
            if case in off:
                verdict.add(off[case], on[case], other_failures)
        verdicts.append(verdict)
    return verdicts
