"""Names the ways in which a run differs from its baseline. The judge decides which of them fail the job.

The one judge. It gives each check its verdict, each guard its advice, and a run its exit code.

It looks at nothing but a run and a baseline. The terminal, pytest and every report show what it says.
"""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from sdpa_cases.kinds import ModelProblem
from sdpa_harness.errors import UsageError
from sdpa_harness.results.baseline import Baseline
from sdpa_harness.results.failures import covers, faults, holds, is_alike, is_graver
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts
from sdpa_harness.results.records import AVOIDED_KERNELS, EXECUTED, CheckKey, Finding, Result, Run, RunHeader, case_of

# Accuracy has drifted when the share of the budget used moves by both. Gradients summed in another order stay below.
_DRIFT_FACTOR, _DRIFT_STEP = 2, 0.1
_MATH_TOLERANCE = 1e-9  # This is far above the rounding of float64, and far below any change of meaning.


class Change(enum.Enum):
    """A kind of change, listed from the most pressing. The values are the words of `--fail-on`."""

    NEW_FAILURE = "new-failure"
    WORSE = "worse-failure"
    OTHER_FAILURE = "other-failure"
    LOST_SUPPORT = "lost-support"
    FIXED = "fixed"
    STILL_FAILING = "still-failing"
    GAINED_SUPPORT = "gained-support"
    OUT_OF_MEMORY = "out-of-memory"
    KERNEL = "other-kernel"
    LESS_ACCURATE = "less-accurate"
    MORE_ACCURATE = "more-accurate"
    PADDING_ROWS = "padding-rows"
    OUTPUT = "output-changed"
    ADDED = "added"
    MISSING = "missing"
    GUARD_VERDICT = "guard-verdict"
    REFERENCE = "reference-moved"

    @property
    def title(self) -> str:
        return _TITLES.get(self.value, self.value.replace("-", " "))


_TITLES = {
    "other-kernel": "another kernel chosen",
    "padding-rows": "padding rows changed",
    "output-changed": "output changed within budget",
    "added": "not in the baseline",
    "missing": "only in the baseline",
    "guard-verdict": "guard verdict changed",
}
SIDE_CHANGES = (Change.KERNEL, Change.LESS_ACCURATE, Change.MORE_ACCURATE, Change.OUTPUT)


def change_of(old: Result | None, new: Result, *, is_accounted_for: bool) -> Change | None:
    """Returns how the status or the failure differs. A failure is accounted for by a known issue or the baseline."""
    if old is None:
        return Change.NEW_FAILURE if new.is_wrong and not is_accounted_for else Change.ADDED
    if new.is_wrong and old.is_wrong:
        return (
            Change.STILL_FAILING if is_accounted_for else Change.OTHER_FAILURE if is_graver(old, new) else Change.WORSE
        )
    if new.is_wrong:
        return Change.GAINED_SUPPORT if is_accounted_for and old.status != "pass" else Change.NEW_FAILURE
    if new.status == "unsupported":
        return Change.LOST_SUPPORT if old.status == "pass" else None
    if new.status == "out_of_memory":
        return Change.OUT_OF_MEMORY if old.status in EXECUTED else None
    if old.is_wrong:
        return Change.FIXED
    if old.status == "unsupported":
        return Change.GAINED_SUPPORT
    return Change.PADDING_ROWS if old.status == "pass" and old.padding_rows != new.padding_rows else None


def side_change_of(old: Result, new: Result) -> Change | None:
    """Returns a change of kernel, accuracy or output, which can occur while the status stays the same."""
    if old.kernel and new.kernel and old.kernel != new.kernel:
        return Change.KERNEL
    if not (old.status == new.status == "pass" and old.padding_rows == new.padding_rows):
        return None
    if old.ratio is not None and new.ratio is not None:
        low, high = sorted((old.ratio, new.ratio))
        if high > max(_DRIFT_FACTOR * low, low + _DRIFT_STEP):
            return Change.LESS_ACCURATE if high == new.ratio else Change.MORE_ACCURATE
    has_fingerprints = None not in (old.fingerprint, new.fingerprint)
    return Change.OUTPUT if has_fingerprints and old.fingerprint != new.fingerprint else None


def environment_changes(old: RunHeader, new: RunHeader) -> dict[str, tuple[str, str]]:
    then, now = ({"harness": header.harness, **header.environment.facts} for header in (old, new))
    return {name: (then.get(name, "-"), now.get(name, "-")) for name in now | then if then.get(name) != now.get(name)}


def moved_references(old: RunHeader, new: RunHeader) -> dict[str, list[str]]:
    """Maps "inputs" or "math" to the reference problems on which it has changed."""
    moved: dict[str, list[str]] = {}
    for case, now in new.reference.items():
        then = old.reference.get(case, now)
        if then.inputs != now.inputs:
            moved.setdefault("inputs", []).append(case)
        elif not math.isclose(then.math, now.math, abs_tol=_MATH_TOLERANCE):
            moved.setdefault("math", []).append(case)
    return moved


class Verdict(enum.IntEnum):
    """What a check means for the job, from the worst."""

    BLAMED = 0
    UNWANTED = 1  # It has a change that --fail-on names.
    UNJUDGED = 2
    EXCUSED = 3
    PASS = 4
    IDLE = 5


class Judged(Struct, gc=False):
    result: Result
    verdict: Verdict
    excuse: str | None
    before: Result | None  # The baseline holds this.
    change: Change | None
    side_change: Change | None

    @property
    def fails_the_job(self) -> bool:
        return self.verdict < Verdict.EXCUSED


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    verdict: str

    @classmethod
    def of(cls, *, gaps: Iterable[str], wrong: str | None, otherwise: str) -> "Outcome":
        """`gaps` are the ways in which what was asked for did not run. They outrank what is `wrong`."""
        if gap := next(iter(gaps), None):
            return cls(2, f"{gap}; besides, {wrong}" if wrong else gap)
        return cls(1, wrong) if wrong else cls(0, otherwise)

    @property
    def word(self) -> str:
        return ("OK", "FAILED", "INCOMPLETE")[self.exit_code]


class Judge:
    """Judges the checks of one run, one at a time. `keys` are all of its checks, made or planned."""

    def __init__(self, header: RunHeader, baseline: Baseline | None, keys: Iterable[CheckKey]) -> None:
        if header.fail_on and not baseline:
            raise UsageError("--fail-on names changes against a baseline, and there is none for this platform")
        self.header, self.baseline = header, baseline
        self._before = baseline.results if baseline else {}
        self._superseded = {key.unguarded() for key in keys if key.guard == header.gate} if header.gate else set()
        self.unwanted = {change for change in Change if change.value in header.fail_on}
        self._unanswered = ("out_of_memory", "unsupported") if header.gate else ("out_of_memory",)
        is_foreign = baseline and baseline.header.environment.platform != header.environment.platform
        varying = ("run", "platform") if is_foreign else ("run",)
        self._varying_issues = {name for name, note in header.issues.items() if note.varies_with in varying}

    def decides(self, result: Result) -> bool:
        """With a gate, only the checks as they would ship with that guard count."""
        gate = self.header.gate
        return gate is None or (result.guard in (gate, None) and result.key not in self._superseded)

    def check(self, result: Result, off: Result | None = None) -> Judged:
        """`off` is the same check without the gate's guard, which must do no worse."""
        old = self._before.get(result.key)
        account = self._account(result, old, off) if result.is_wrong else None
        # A program makes this very call. If its numbers are wrong, so is the program, whoever's fault that is.
        is_shipped = (off or result).captured == "asked"
        change = change_of(old, result, is_accounted_for=bool(account)) if self.baseline else None
        side_change = side_change_of(old, result) if old else None
        is_lost = result.status not in EXECUTED and ((old and old.status == "pass") or (off and off.status in EXECUTED))
        excuse, verdict = None, Verdict.PASS if result.status == "pass" else Verdict.IDLE
        if result.is_wrong or is_lost:
            excuse = self._excuse(result, None if is_shipped else account)
            verdict = Verdict.EXCUSED if excuse else Verdict.UNJUDGED if result.is_unjudged else Verdict.BLAMED
        elif is_shipped and result.status in self._unanswered and self.decides(result):
            verdict = Verdict.UNJUDGED
        if verdict >= Verdict.EXCUSED and (change in self.unwanted or side_change in self.unwanted):
            verdict = Verdict.UNWANTED
        return Judged(result, verdict, excuse, old, change, side_change)

    def _excuse(self, result: Result, account: str | None) -> str | None:
        if not self.decides(result):
            return f"not as shipped with {self.header.gate}"
        return "the program's own call is right" if result.captured and result.is_lesser else account

    def _account(self, result: Result, old: Result | None, off: Result | None) -> str | None:
        """Returns the known issue or baseline that accounts for every finding, or None."""
        if result.is_unjudged:
            return None
        steady = [each for each in faults(result) if each.known not in self._varying_issues]
        plain = self._before.get(result.key.unguarded())
        if old and old.status in EXECUTED:
            is_covered = _was_accepted(result, steady, old)
        else:  # A guard that the baseline never ran is not to blame for a failure that it accepted without one.
            is_covered = all(each.known for each in steady) or bool(plain and not old and covers(plain, result))
        # A gate's guard may do worse than no guard only where the baseline has accepted just that.
        if off and off.status in EXECUTED and not (old and old.is_wrong and plain and covers(off, plain)):
            is_covered = is_covered and off.is_wrong and _was_accepted(result, steady, off)
        if not is_covered:
            return None
        return f"known issue {result.known}" if result.known else "failing in the baseline too"


def _was_accepted(result: Result, findings: list[Finding], old: Result) -> bool:
    """The old size outranks a known issue. That only adds what an error hid, or an error in place of wrong numbers."""
    for finding in findings:
        may_be_new = old.is_wrong and finding.known and (old.status != "fail" or finding.kind == "exception")
        was_there = any(is_alike(each, finding) for each in old.findings)
        if is_graver(result, old) or not (holds(old, finding) if was_there else may_be_new):
            return False
    return True


@dataclass(frozen=True)
class Judgement:
    run: Run
    baseline: Baseline | None = None
    asks_for_baseline: bool = False  # If it is set, as in `compare`, the baseline's checks count as asked for.

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.run.header, self.baseline, (result.key for result in self.run.results))

    @cached_property
    def checks(self) -> list[Judged]:
        results, gate = self.run.results, self.run.header.gate
        offs = {result.key._replace(guard=gate): result for result in results if gate and result.guard is None}
        return [self._judge.check(result, offs.get(result.key) if offs else None) for result in results]

    @cached_property
    def guards(self) -> list[GuardVerdict]:
        return guard_verdicts(self.run)

    @cached_property
    def guard_changes(self) -> list[tuple[GuardVerdict, GuardVerdict]]:
        """The old and new verdicts that differ, on the checks that both sides have."""
        shared = [(each.before, each.result) for each in self.checks if each.before]
        moved = {new.backend for old, new in shared if old.status != new.status}
        then, now = ([pair[side] for pair in shared if pair[1].backend in moved] for side in (0, 1))
        before, after = guard_verdicts(Run(self.run.header, then)), guard_verdicts(Run(self.run.header, now))
        return [(old, new) for old, new in zip(before, after, strict=True) if old.word != new.word]

    @cached_property
    def missing(self) -> list[Result]:
        """The baseline's checks that the run lacks."""
        present = {each.result.key for each in self.checks if each.before}
        return [old for key, old in self.baseline.results.items() if key not in present] if self.baseline else []

    @cached_property
    def changes(self) -> dict[Change, int]:
        counts = Counter(change for each in self.checks for change in (each.change, each.side_change) if change)
        if self.baseline:
            counts[Change.MISSING], counts[Change.GUARD_VERDICT] = len(self.missing), len(self.guard_changes)
            counts[Change.REFERENCE] = sum(map(len, moved_references(self.baseline.header, self.run.header).values()))
        return {change: counts[change] for change in Change if counts[change]}

    @cached_property
    def outcome(self) -> Outcome:
        header = self.run.header
        executed = [each for each in self.run.results if each.status in EXECUTED and self._judge.decides(each)]
        wrong, right = self._wrong(len(executed)), f"nothing new is wrong in {len(executed):,} executed checks"
        right += f", as they would ship with {header.gate}" if header.gate else ""
        right += f"; this is not a whole run, as {header.reach.limit} ended it" if header.reach else ""
        return Outcome.of(gaps=self._gaps(executed, is_wrong=bool(wrong)), wrong=wrong, otherwise=right)

    def _wrong(self, executed: int) -> str | None:
        blamed = Counter(each.result.is_wrong for each in self.checks if each.verdict is Verdict.BLAMED)
        wrong = f"{blamed[True]:,} of {executed:,} executed checks show something new that is wrong"
        lost = f"{blamed[False]:,} of the checks that used to run no longer do"
        if reasons := [words for words, count in ((wrong, blamed[True]), (lost, blamed[False])) if count]:
            return ", and ".join(reasons + (["the run stopped there"] if self.run.header.stopped_at_failures else []))
        unwanted = [f"{each.title} ({n:,})" for each, n in self.changes.items() if each in self._judge.unwanted]
        return f"no regression, but changes that --fail-on names: {', '.join(unwanted)}" if unwanted else None

    def _gaps(self, executed: list[Result], *, is_wrong: bool) -> Iterator[str]:
        run, baseline = self.run, self.baseline
        if not run.header.ended_as_asked and not (run.header.stopped_at_failures and is_wrong):
            yield run.why_unfinished
        if baseline and not baseline.header.complete:
            yield f"{baseline.path} is a run that did not finish, so it cannot serve as a baseline"
        if unjudged := [each.result for each in self.checks if each.verdict is Verdict.UNJUDGED]:
            how = (
                "broke off outside a kernel's call"
                if unjudged[0].is_unjudged
                else "are captured calls that did not run"
            )
            yield f"{len(unjudged):,} of {len(run.results):,} checks {how}, and have no verdict"
        if not run.header.ended_as_asked:
            return
        busy = {result.backend for result in executed}
        named = [name for name in run.header.backends if not run.header.shard or name in run.header.unavailable]
        for backend in (*run.header.required, *named):
            if backend not in busy:
                role = "required" if backend in run.header.required else "named"
                yield f"the {role} backend {backend} executed nothing{_why(run, backend)}"
        if not executed:
            yield f"no check was executed{_why(run)}"
        if baseline and (absent := Counter(old.backend for old in self._wrongly_missing(baseline))):
            counts = ", ".join(f"{count:,} of {backend}" for backend, count in absent.items())
            yield f"the run lacks checks of {baseline.path}: {counts}"

    def _wrongly_missing(self, baseline: Baseline) -> Iterator[Result]:
        """Another suite, shard or set of guards is allowed."""
        header, cases = self.run.header, {result.case for result in self.run.results}
        has_same_cases = baseline.header.format == "run" and baseline.header.selection == header.selection
        for old in self.missing:
            if self.asks_for_baseline:
                if (has_same_cases or old.case in cases) and _is_always_planned(old, header):
                    yield old
            elif old.status in EXECUTED and old.backend in header.unavailable and old.case in cases and not old.guard:
                yield old


def _is_always_planned(check: Result, header: RunHeader) -> bool:
    """The guarded checks of models, and those of the avoid- guards, vary with the libraries."""
    if check.guard is None:
        return True
    in_a_model = isinstance(case_of(check.case).problem, ModelProblem)
    return check.guard in header.guards and AVOIDED_KERNELS.keys().isdisjoint(check.guard.split("+")) and not in_a_model


def _why(run: Run, backend: str | None = None) -> str:
    if run.header.reach:
        return f" within {run.header.reach.limit}"
    reasons = (result.reason for result in run.results if result.reason and backend in (None, result.backend))
    return f": {reason}" if (reason := next(reasons, None)) else ""
