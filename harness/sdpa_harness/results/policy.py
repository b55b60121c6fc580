"""Which results count against a run, and the exit code that follows."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from sdpa_harness.results.baseline import Baseline
from sdpa_harness.results.change import Change
from sdpa_harness.results.comparison import compare
from sdpa_harness.results.known_issues import KnownIssue
from sdpa_harness.results.records import EXECUTED, FAILURES, CheckKey, Result, Run


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    verdict: str

    @property
    def word(self) -> str:
        return ("OK", "FAILED", "INCOMPLETE")[self.exit_code]


@dataclass(frozen=True)
class Policy:
    known_issues: Sequence[KnownIssue] = ()
    baseline: Baseline | None = None
    required: Sequence[str] = ()
    gate: str | None = None
    superseded: frozenset[CheckKey] = frozenset()  # unguarded checks that also run with the gate's guard
    fail_on: Collection[Change] = ()  # beyond regressions

    def gated(self, keys: Iterable[CheckKey]) -> "Policy":
        """For a run of these checks."""
        shipped = (key for key in keys if key.guard == self.gate) if self.gate else ()
        return replace(self, superseded=frozenset(key.unguarded() for key in shipped))

    def decides(self, result: Result) -> bool:
        """With a gate, only the checks as they would ship with that guard do."""
        return self.gate is None or (result.guard in (self.gate, None) and result.key not in self.superseded)

    def excuse(self, result: Result) -> str | None:
        """Why a result does not count against the run, if it looks as though it should."""
        if not self.decides(result):
            return f"not as shipped with {self.gate}"
        if self.baseline and self.baseline.regressed(result):
            return None
        if result.known:
            return f"known issue {result.known}"
        return "failing in the baseline too" if self.baseline and self.baseline.accounts_for(result) else None

    def blames(self, result: Result) -> bool:
        wrong = result.status in FAILURES or bool(self.baseline and self.baseline.regressed(result))
        return wrong and self.excuse(result) is None

    def outcome(self, run: Run, *, cut_short: str | None = None) -> Outcome:
        """`cut_short` says why the run ended early, unless that was at its limit of failures."""
        if cut_short:
            return Outcome(2, cut_short)
        if self.baseline and not self.baseline.complete:
            return Outcome(2, f"{self.baseline.path} is a run that did not finish, so it cannot serve as a baseline")
        executed = [result for result in run.results if result.status in EXECUTED and self.decides(result)]
        blamed = sum(map(self.blames, run.results))
        if run.header.complete or not blamed:
            for backend in self.required:
                if not any(result.backend == backend for result in executed):
                    return Outcome(2, f"the required backend {backend} executed nothing{_why(run, backend)}")
            if not executed:
                return Outcome(2, f"no check was executed{_why(run)}")
        if blamed:
            early = "" if run.header.complete else ", and the run stopped there"
            return Outcome(1, f"{blamed:,} of {len(run.results):,} checks show something new that is wrong{early}")
        counts = compare(self.baseline, run).counts() if self.baseline and self.fail_on else {}
        if unwanted := [f"{change.title} ({count:,})" for change, count in counts.items() if change in self.fail_on]:
            return Outcome(1, f"no regression, but changes that --fail-on names: {', '.join(unwanted)}")
        gated = f", as they would ship with {self.gate}" if self.gate else ""
        return Outcome(0, f"nothing new is wrong in {len(executed):,} executed checks{gated}")


def _why(run: Run, backend: str | None = None) -> str:
    reasons = (result.reason for result in run.results if result.reason and backend in (None, result.backend))
    return f": {reason}" if (reason := next(reasons, None)) else ""
