"""Gives each check its verdict and a run its exit code, and names how the run differs from its baseline.

The only inputs are a run and a baseline (earlier results that were accepted). The terminal, pytest and every report
show these verdicts. A guard is a workaround that wraps SDPA. The gate is the guard that `--gate` names: the user ships
with it, so only the checks as they would ship decide the exit code. docs/verdict.md states the rules.
"""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from sdpa_cases.case import USERS_MODEL
from sdpa_harness.errors import UsageError
from sdpa_harness.guard_specs import specs_of
from sdpa_harness.origins import origin_of
from sdpa_harness.results.baseline import Baseline
from sdpa_harness.results.failures import covers, covers_finding, faults, has_worse_status, is_same_fault
from sdpa_harness.results.guard_verdicts import GuardVerdict, guard_verdicts
from sdpa_harness.results.records import EXECUTED, CheckKey, Result, Run, RunHeader, case_of

# Accuracy has changed if the error, as a share of its budget, moves by both this factor and this step.
# Summing gradients in another order moves it by less.
_ACCURACY_FACTOR, _ACCURACY_STEP = 2, 0.1
_MATH_TOLERANCE = 1e-9  # This is far above the rounding of float64, and far below any change in the formula.


class Change(enum.Enum):
    """A way to differ from the baseline, the most important first. The values are the choices of `--fail-on`."""

    NEW_FAILURE = "new-failure"
    WORSE = "worse-failure"
    OTHER_FAILURE = "other-failure"
    LOST_SUPPORT = "lost-support"
    FIXED = "fixed"
    STILL_FAILING = "still-failing"
    GAINED_SUPPORT = "gained-support"
    OUT_OF_MEMORY = "out-of-memory"
    KERNEL = "other-kernel"
    DETERMINISM = "determinism"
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
    "determinism": "determinism changed",
    "padding-rows": "padding rows changed",
    "output-changed": "output changed within budget",
    "added": "not in the baseline",
    "missing": "only in the baseline",
    "guard-verdict": "guard verdict changed",
}


def _main_change(old: Result | None, new: Result, *, is_covered: bool) -> Change | None:
    """Returns how the status or the failure differs. `is_covered`: a known issue or the baseline covers the failure."""
    if old is None:
        return Change.NEW_FAILURE if new.is_wrong and not is_covered else Change.ADDED
    if new.is_wrong and old.is_wrong:
        if is_covered:
            return Change.STILL_FAILING
        return Change.OTHER_FAILURE if has_worse_status(old, new) else Change.WORSE
    if new.is_wrong:
        return Change.GAINED_SUPPORT if is_covered and old.status != "pass" else Change.NEW_FAILURE
    if new.status == "unsupported":
        return Change.LOST_SUPPORT if old.status == "pass" else None
    if new.status == "out_of_memory":
        return Change.OUT_OF_MEMORY if old.status in EXECUTED else None
    if old.is_wrong:
        return Change.FIXED
    if old.status == "unsupported":
        return Change.GAINED_SUPPORT
    return Change.PADDING_ROWS if old.status == "pass" and old.padding_rows != new.padding_rows else None


def _side_change(old: Result, new: Result) -> Change | None:
    """Returns a change of determinism, kernel, accuracy or output, which can occur while the status stays the same."""
    if {old.same_bits, new.same_bits} == {True, False}:
        return Change.DETERMINISM
    if old.kernel and new.kernel and old.kernel != new.kernel:
        return Change.KERNEL
    if old.on_math is not None and new.on_math is not None and old.on_math != new.on_math:
        return Change.KERNEL
    if not (old.status == new.status == "pass" and old.padding_rows == new.padding_rows):
        return None
    if old.ratio is not None and new.ratio is not None:
        low, high = sorted((old.ratio, new.ratio))
        if high > max(_ACCURACY_FACTOR * low, low + _ACCURACY_STEP):
            return Change.LESS_ACCURATE if high == new.ratio else Change.MORE_ACCURATE
    has_fingerprints = None not in (old.fingerprint, new.fingerprint)
    return Change.OUTPUT if has_fingerprints and old.fingerprint != new.fingerprint else None


def environment_changes(old: RunHeader, new: RunHeader) -> dict[str, tuple[str, str]]:
    then, now = ({"harness": header.harness, **header.environment.facts} for header in (old, new))
    return {name: (then.get(name, "-"), now.get(name, "-")) for name in now | then if then.get(name) != now.get(name)}


def moved_references(old: RunHeader, new: RunHeader) -> dict[str, list[str]]:
    """Maps "inputs" or "math" to the fixed problems whose generated inputs, or float64 MATH output, have changed."""
    moved: dict[str, list[str]] = {}
    for case, now in new.reference.items():
        then = old.reference.get(case, now)
        if then.inputs != now.inputs:
            moved.setdefault("inputs", []).append(case)
        elif not math.isclose(then.math, now.math, abs_tol=_MATH_TOLERANCE):
            moved.setdefault("math", []).append(case)
    return moved


class Verdict(enum.IntEnum):
    """What a check means for the job, the worst first."""

    FAILED = 0  # The result is wrong, or the check used to run and no longer does.
    FAIL_ON = 1  # The check differs from the baseline in a way that --fail-on names.
    NO_VERDICT = 2  # The check had to give an answer and did not, so the run is incomplete.
    EXPECTED_FAILURE = 3
    PASSED = 4
    NOT_EXECUTED = 5


class JudgedCheck(Struct, gc=False):
    result: Result
    verdict: Verdict
    why_expected: str | None  # This is the reason why a failure does not fail the job.
    before: Result | None  # This is the same check in the baseline.
    change: Change | None
    side_change: Change | None

    @property
    def fails_the_job(self) -> bool:
        return self.verdict < Verdict.EXPECTED_FAILURE

    @property
    def is_newly_accepted(self) -> bool:
        return self.result.newly_accepted and not self.fails_the_job

    @property
    def changes(self) -> list[Change]:
        return [change for change in (self.change, self.side_change) if change]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    verdict: str

    @classmethod
    def of(cls, *, gaps: Iterable[str], wrong: str | None, otherwise: str) -> "Outcome":
        """`gaps` say what was asked for and did not run. The first of them takes precedence over what is `wrong`."""
        if gap := next(iter(gaps), None):
            return cls(2, f"{gap}; besides, {wrong}" if wrong else gap)
        return cls(1, wrong) if wrong else cls(0, otherwise)

    @property
    def word(self) -> str:
        return ("OK", "FAILED", "INCOMPLETE")[self.exit_code]


class Judge:
    """Judges the checks of one run, one at a time. `keys` are all of the run's checks, finished or planned."""

    def __init__(self, header: RunHeader, baseline: Baseline | None, keys: Iterable[CheckKey]) -> None:
        if header.fail_on and not baseline:
            raise UsageError("--fail-on names changes against a baseline, and there is none for this platform")
        self.header, self.baseline = header, baseline
        self.fail_on = {change for change in Change if change.value in header.fail_on}
        self._old_results = baseline.results if baseline else {}
        self._replaced_by_gate = {key.unguarded() for key in keys if key.guard == header.gate} if header.gate else set()
        # A baseline cannot say on which checks these known issues appear, or how large they are.
        is_other_platform = baseline and baseline.header.environment.platform != header.environment.platform
        varying = ("run", "platform") if is_other_platform else ("run",)
        self._varying_issues = {name for name, note in header.issues.items() if note.varies_with in varying}

    def would_ship(self, result: Result) -> bool:
        """With a gate, a check counts if it has the gate's guard, or is unguarded and that guard does not alter it."""
        gate = self.header.gate
        if result.case in self.header.ships_with:
            return result.guard in self.header.ships_with[result.case]
        return gate is None or (result.guard in (gate, None) and result.key not in self._replaced_by_gate)

    def check(self, result: Result, ungated: Result | None = None) -> JudgedCheck:
        """For a check with the gate's guard, `ungated` is the same check without it. The guard must not do worse."""
        old = self._old_results.get(result.key)
        is_covered = result.is_wrong and self._is_covered(result, old, ungated)
        change = _main_change(old, result, is_covered=is_covered) if self.baseline else None
        side_change = _side_change(old, result) if old else None
        verdict, why_expected = self._classify(result, old, ungated, is_covered)
        if verdict >= Verdict.EXPECTED_FAILURE and (change in self.fail_on or side_change in self.fail_on):
            verdict = Verdict.FAIL_ON
        return JudgedCheck(result, verdict, why_expected, old, change, side_change)

    def _classify(
        self, result: Result, old: Result | None, ungated: Result | None, is_covered: bool
    ) -> tuple[Verdict, str | None]:
        if result.status == "pass" and not result.findings:
            return Verdict.PASSED, None
        # The call is made by the user's program. Wrong numbers make that program wrong, even in a known issue.
        is_programs_call = (ungated or result).captured == "asked"
        gate = self.header.gate or " or ".join(filter(None, self.header.ships_with.get(result.case, ())))
        used_to_run = (old and old.status == "pass") or (ungated and ungated.status in EXECUTED)
        if not result.is_wrong and not used_to_run:
            is_unanswered = result.status == "out_of_memory" or self.header.gate  # A gate accepts no declined call.
            if is_programs_call and is_unanswered and self.would_ship(result):
                return Verdict.NO_VERDICT, None
            return Verdict.NOT_EXECUTED, None
        if not self.would_ship(result):
            return Verdict.EXPECTED_FAILURE, f"not as shipped with {gate}"
        if result.captured and result.is_less_severe:
            return Verdict.EXPECTED_FAILURE, "the program's own call is right"
        if result.captured == "extra" and _only_changes_model(result):
            return Verdict.EXPECTED_FAILURE, "the model does not ship with this guard"
        is_accepted_model = old and old.is_wrong and case_of(result.case).problem.function
        if is_covered and (is_accepted_model or not is_programs_call):
            why = f"known issue {result.known}" if result.known else "failing in the baseline too"
            return Verdict.EXPECTED_FAILURE, why
        return (Verdict.NO_VERDICT if result.failed_outside_kernel else Verdict.FAILED), None

    def _is_covered(self, result: Result, old: Result | None, ungated: Result | None) -> bool:
        """Returns whether a known issue or the baseline covers every finding of a failed check."""
        if result.failed_outside_kernel:
            return False
        old_unguarded = self._old_results.get(result.key.unguarded())
        if ungated and ungated.status in EXECUTED:
            # The gate's guard may do worse than no guard only where the baseline has accepted exactly that.
            was_accepted = old and old.is_wrong and old_unguarded and covers(ungated, old_unguarded)
            if not was_accepted and not (ungated.is_wrong and self._is_no_worse(result, ungated)):
                return False
        if old and old.status in EXECUTED:
            return self._is_no_worse(result, old)
        if all(finding.known for finding in faults(result)):
            return True
        # If the baseline never ran this guard, a failure that it accepted without the guard is not the guard's doing.
        return old is None and old_unguarded is not None and covers(old_unguarded, result)

    def _is_no_worse(self, result: Result, old: Result) -> bool:
        """A finding that the old result has must not have grown, even if it is a known issue."""
        for finding in faults(result):
            if finding.known in self._varying_issues:
                continue
            if has_worse_status(result, old):
                return False
            if any(is_same_fault(each, finding) for each in old.findings):
                is_accepted = covers_finding(old, finding)
            else:  # A known issue may be new only if an error hid it before, or it is an error itself.
                may_be_new = old.is_wrong and (old.status != "fail" or finding.kind == "exception")
                is_accepted = may_be_new and bool(finding.known)
            if not is_accepted:
                return False
        return True


class Judgement:
    """The verdicts on a whole run. With `needs_baseline_checks`, lacking a baseline's check makes it incomplete."""

    def __init__(self, run: Run, baseline: Baseline | None = None, *, needs_baseline_checks: bool = False) -> None:
        self.run, self.baseline, self.needs_baseline_checks = run, baseline, needs_baseline_checks
        self._judge = Judge(run.header, baseline, (result.key for result in run.results))

    @cached_property
    def checks(self) -> list[JudgedCheck]:
        results, header, ungated = self.run.results, self.run.header, {}
        for result in results if header.gate or header.ships_with else ():
            for gate in header.ships_with.get(result.case, [header.gate]):
                if gate and result.guard is None:
                    ungated[result.key._replace(guard=gate)] = result
        return [self._judge.check(result, ungated.get(result.key) if ungated else None) for result in results]

    @cached_property
    def guards(self) -> list[GuardVerdict]:
        return guard_verdicts(self.run)

    @cached_property
    def guard_changes(self) -> list[tuple[GuardVerdict, GuardVerdict]]:
        """The old and new verdicts on guards that differ, judged on the checks that both sides have."""
        pairs = [(check.before, check.result) for check in self.checks if check.before]
        changed = {new.backend for old, new in pairs if old.status != new.status}
        # Files from before there were patches do not say whether a guard was idle.
        changed |= {new.backend for old, new in pairs if old.idle != new.idle and new.guard in self.run.header.patches}
        before = guard_verdicts(Run(self.run.header, [old for old, _ in pairs if old.backend in changed]))
        after = guard_verdicts(Run(self.run.header, [new for _, new in pairs if new.backend in changed]))
        return [(old, new) for old, new in zip(before, after, strict=True) if old.word != new.word]

    @cached_property
    def missing(self) -> list[Result]:
        """The baseline's checks that the run lacks."""
        present = {check.result.key for check in self.checks if check.before}
        return [old for key, old in self.baseline.results.items() if key not in present] if self.baseline else []

    @cached_property
    def changes(self) -> dict[Change, int]:
        counts = Counter(change for check in self.checks for change in check.changes)
        if self.baseline:
            counts[Change.MISSING], counts[Change.GUARD_VERDICT] = len(self.missing), len(self.guard_changes)
            counts[Change.REFERENCE] = sum(map(len, moved_references(self.baseline.header, self.run.header).values()))
        return {change: counts[change] for change in Change if counts[change]}

    @cached_property
    def outcome(self) -> Outcome:
        header = self.run.header
        executed = [each for each in self.run.results if each.status in EXECUTED and self._judge.would_ship(each)]
        success = f"nothing new is wrong in {len(executed):,} executed check{_plural(len(executed))}"
        if header.gate:
            success += f", as they would ship with {header.gate}"
        if accepted := sum(check.is_newly_accepted for check in self.checks):
            success = f"this change accepts {accepted:,} failing check{_plural(accepted)}; otherwise {success}"
        if header.reach:
            success += f"; this is not a whole run, as {header.reach.limit} ended it"
        why_failed = self._why_failed(len(executed))
        return Outcome.of(gaps=self._why_incomplete(executed, bool(why_failed)), wrong=why_failed, otherwise=success)

    def _why_failed(self, executed: int) -> str | None:
        failed = [check.result for check in self.checks if check.verdict is Verdict.FAILED]
        if not failed:
            named = [f"{each.title} ({n:,})" for each, n in self.changes.items() if each in self._judge.fail_on]
            if Change.GUARD_VERDICT in self._judge.fail_on:
                named += [f"{new.guard} on {new.backend} is now {new.word}" for _, new in self.guard_changes[:3]]
            return f"no regression, but changes that --fail-on names: {', '.join(named)}" if named else None
        wrong, reasons = sum(result.is_wrong for result in failed), []
        if wrong:
            reasons.append(f"{wrong:,} of {executed:,} executed checks show something new that is wrong")
        if wrong < len(failed):
            reasons.append(f"{len(failed) - wrong:,} of the checks that used to run no longer do")
        if self.run.header.stopped_at_failures:
            reasons.append("the run stopped there")
        return ", and ".join(reasons)

    def _why_incomplete(self, executed: list[Result], has_failed: bool) -> Iterator[str]:
        run, header, baseline = self.run, self.run.header, self.baseline
        was_cut_short = not header.complete and not header.reach  # Ending at --minutes is what was asked for.
        if was_cut_short and not (header.stopped_at_failures and has_failed):
            yield run.why_unfinished
        if baseline and not baseline.header.complete:
            yield f"{baseline.path} is a run that did not finish, so it cannot serve as a baseline"
        if unjudged := [check.result for check in self.checks if check.verdict is Verdict.NO_VERDICT]:
            how = "are a program's calls that did not run"
            if unjudged[0].failed_outside_kernel:
                how = "broke off outside a kernel's call"
            yield f"{len(unjudged):,} of {len(run.results):,} checks {how}, and have no verdict"
        checksums = {(each.case, each.model.checksum) for each in run.results if each.model and each.model.checksum}
        for case, count in Counter(case for case, _ in checksums).most_common(1):
            if count > 1:
                yield f"{case} got other weights or inputs in each process; seed the generator that draws them"
        if was_cut_short:
            return
        active = {result.backend for result in executed}
        # One shard may hold no case that a named backend supports.
        named = [name for name in header.backends if not header.shard or name in header.unavailable]
        for backend in (*header.required, *named):
            if backend not in active:
                role = "required" if backend in header.required else "named"
                yield f"the {role} backend {backend} executed nothing{self._why_not_executed(backend)}"
        ran = {result.case for result in executed}
        for result in run.results:
            if result.case.startswith(USERS_MODEL) and result.case not in ran and self._judge.would_ship(result):
                yield f"no backend executed {result.case}: {result.reason}"
        if not executed:
            yield f"no check was executed{self._why_not_executed()}"
        if baseline and (absent := Counter(old.backend for old in self._required_but_missing(baseline))):
            counts = ", ".join(f"{count:,} of {backend}" for backend, count in absent.items())
            yield f"the run lacks checks of {baseline.path}: {counts}"

    def _why_not_executed(self, backend: str | None = None) -> str:
        if self.run.header.reach:
            return f" within {self.run.header.reach.limit}"
        reasons = [each.reason for each in self.run.results if each.reason and backend in (None, each.backend)]
        return f": {reasons[0]}" if reasons else ""

    def _required_but_missing(self, baseline: Baseline) -> Iterator[Result]:
        """Yields the baseline's checks that the run wrongly lacks. Another suite, shard or set of guards is allowed."""
        header, cases = self.run.header, {result.case for result in self.run.results}
        has_same_cases = baseline.header.format == "run" and baseline.header.selection == header.selection
        tried = {(result.backend, result.guard) for result in self.run.results}
        for old in self.missing:
            if old.guard and origin_of(old.backend).is_users_code and (old.backend, old.guard) not in tried:
                continue  # A user's kernel gets only the guards that are named.
            if self.needs_baseline_checks:
                if (has_same_cases or old.case in cases) and _is_always_planned(old, header):
                    yield old
            elif old.status in EXECUTED and old.backend in header.unavailable and old.case in cases and not old.guard:
                yield old


def _plural(count: int) -> str:
    return "" if count == 1 else "s"


def _only_changes_model(result: Result) -> bool:
    """Returns whether a built-in guard's one fault is that it does not suit the model. No kernel is wrong then."""
    is_built_in = result.guard and not any(spec.is_users_code for spec in specs_of(result.guard))
    return bool(is_built_in) and {finding.kind for finding in result.findings} == {"changes_model"}


def _is_always_planned(check: Result, header: RunHeader) -> bool:
    """Returns False for guarded checks that depend on the installed libraries: those of models and `avoid-*` guards."""
    if check.guard is None:
        return True
    avoids_a_kernel = any(spec.avoids for spec in specs_of(check.guard))
    return check.guard in header.guards and not avoids_a_kernel and not case_of(check.case).problem.is_model
