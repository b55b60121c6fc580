"""Builds the sections of a run's report from its verdicts.

The terminal, Markdown and HTML all show these sections. Nothing here decides a verdict. A guard is a workaround.
"""

import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sdpa_cases.case import USERS_MODEL
from sdpa_cases.suites import COVERING
from sdpa_harness.origins import origin_of
from sdpa_harness.report import coverage
from sdpa_harness.report.causes import cause_items, find_causes, format_checks, format_modules, group_by
from sdpa_harness.report.grouping import short_reason, size
from sdpa_harness.report.guards import brief_guards_section, guards_section
from sdpa_harness.report.models import model_sections
from sdpa_harness.report.sections import Item, Quoting, Section
from sdpa_harness.report.wording import COMPARISONS
from sdpa_harness.results.judge import Change, Judgement, Outcome, Verdict, environment_changes, moved_references
from sdpa_harness.results.records import EXECUTED, FAILURES, LESS_SEVERE, Result, case_of, family_of

_REPLAYS = {"graph": "of one captured graph", "eager": "eager calls on the same buffers, as this device has no graphs"}
_WARNINGS = {
    "inputs": "the generated values have changed, so equal ids are no longer equal cases",
    "math": "torch's MATH backend in float64 gives other answers",
    "harness": "the harness's versions differ, so a change may come from its suites or budgets",
    "platform": "the baseline comes from another platform",
}


class Summary(NamedTuple):
    """What a command prints at its end."""

    outcome: Outcome
    context: list[str]
    sections: Sequence[Section] = ()
    next_steps: Sequence[str] = ()


class BackendTally(NamedTuple):
    verdicts: Counter[Verdict]
    statuses: Counter[str]  # These are the columns of the table of backends.
    kernels: list[str]
    budget_used: float | None  # This is the largest share of its budget that a passing check used.


class RunReport:
    """Everything that the reports say about one judged run."""

    def __init__(self, judgement: Judgement) -> None:
        self.judgement, self.run, self.baseline = judgement, judgement.run, judgement.baseline
        self.outcome, self.causes = judgement.outcome, find_causes(judgement)
        self.environment = environment_changes(self.baseline.header, self.run.header) if self.baseline else {}
        self._skip_reasons: dict[str, Counter[str]] = defaultdict(Counter)  # Unavailable backends are left out.
        for result in self.run.results:
            if result.status not in EXECUTED and result.backend not in self.run.header.unavailable:
                self._skip_reasons[result.backend][short_reason(result)] += 1
        self.not_tested = list(self._not_tested())

    @cached_property
    def backends(self) -> dict[str, BackendTally]:
        """A required backend has a tally even if it has no check, since that is what makes the run incomplete."""
        checks, tallies = group_by(self.judgement.checks, lambda check: check.result.backend), {}
        for name in sorted({*checks, *self.run.header.required}):
            results = [check.result for check in checks.get(name, ())]
            verdicts = Counter(check.verdict for check in checks.get(name, ()))
            kernels = sorted({result.kernel for result in results if result.kernel})
            budget_used = max((result.ratio or 0 for result in results if result.status == "pass"), default=None)
            tallies[name] = BackendTally(verdicts, Counter(map(_status_column, results)), kernels, budget_used)
        return tallies

    @cached_property
    def of_users_models(self) -> list[Result]:
        return [each for each in self.run.results if each.case.startswith(USERS_MODEL)]

    @property
    def _has_only_users_models(self) -> bool:
        return 0 < len(self.of_users_models) == len(self.run.results)

    @cached_property
    def accepted(self) -> int:
        return sum(check.is_newly_accepted for check in self.judgement.checks)

    @property
    def word(self) -> str:
        """A change that makes itself green by its own rules passes, but does not read as OK."""
        if self.outcome.exit_code or not (self.accepted or self.run.header.base_changes):
            return self.outcome.word
        return "ACCEPTS" if self.accepted else "RULES CHANGED"

    @property
    def ran_on_a_gpu(self) -> bool:
        environment = self.run.header.environment
        return family_of(environment.platform) != "cpu" and not environment.is_stand_in

    @property
    def platform_in_words(self) -> str:
        environment, label = self.run.header.environment, self.run.header.label
        return f"{environment.platform} with torch {environment.torch}" + (f" ({label})" if label else "")

    @cached_property
    def coverages(self) -> list[coverage.Coverage]:
        return coverage.coverage_of_run(self.run)

    @cached_property
    def details(self) -> list[Section]:
        """The sections that the HTML page shows as they are. The page lays out the other sections itself."""
        sections = [*model_sections(self.run), guards_section(self.judgement), self._determinism_section()]
        sections += [self._known_issues_section(), *self.baseline_sections()]
        return [each for each in sections if each.rows or each.items]

    @cached_property
    def sections(self) -> list[Section]:
        not_tested = Section("Not tested", items=[Item(line) for line in self.not_tested], on_first_screen=True)
        sections = [*self._cause_sections(failing=True), self._backends_section(), not_tested]
        if self.run.header.suite in COVERING:
            sections.append(coverage.overview(self.coverages))
        skipped = []
        for backend, reasons in sorted(self._skip_reasons.items()):
            lines = [Quoting.of(f"{count:,}: ", reason) for reason, count in reasons.most_common(5)]
            skipped.append(Item(f"{backend}: {format_checks(reasons.total())}", lines))
        sections.append(Section("Not executed, by commonest reason", items=skipped))
        sections += [*self.details, *self._cause_sections(failing=False)]
        return [each for each in sections if each.rows or each.items]

    def context(self) -> Iterator[str]:
        """Yields the lines that say what ran, where, and under which rules."""
        header, environment = self.run.header, self.run.header.environment
        cases = f"suite {header.suite}" if header.suite else "chosen cases"
        if self._has_only_users_models:
            cases = format_modules([f"model {case_of(each.case).problem.function}" for each in self.run.results])
        if header.where:
            cases += f" where {' and '.join(header.where)}"
        if header.shard:
            cases += f", shard {header.shard}"
        variables = f", with {' '.join(environment.variables)}" if environment.variables else ""
        yield f"{cases} on {environment.device} ({environment.platform}), torch {environment.torch}{variables}"
        if arithmetic := environment.details.get("arithmetic"):
            yield f"the error budget allows for this platform's arithmetic: {arithmetic}"
        if self.baseline:
            yield f"baseline: {self.baseline.path}, recorded with torch {self.baseline.header.environment.torch}"
        else:
            yield f"no baseline for {environment.platform} is in use"
        if header.gate:
            yield f"gate: only the checks as they would ship with {header.gate} decide"
        for how, count in sorted(Counter(result.replay for result in self.run.results if result.replay).items()):
            yield f"replays, in {format_checks(count)}: {_REPLAYS.get(how, how)}"
        if header.repeat:
            yield f"each check made {header.repeat:,} further calls, in search of races"
        for name, how in header.conventions.items():
            yield f"{name} is judged by its own conventions: {how}"

    def _not_tested(self) -> Iterator[str]:
        """Yields what the run did not test, so that nobody reads too much into a passing run."""
        header, results = self.run.header, self.run.results
        if header.environment.is_stand_in:
            yield "No GPU kernel ran: the device is emulated, and only torch's host code is real"
        elif family_of(header.environment.platform) == "cpu":
            yield "No GPU kernel ran: this run was on the CPU"
        if interpreted := {each.backend for each in results if each.kernel and each.kernel.endswith("-interpreter")}:
            yield f"{', '.join(sorted(interpreted))} ran in an interpreter: the source, not a compiled kernel"
        if header.reach:
            yield f"Only {header.reach} ran within {header.reach.limit}"
        if header.shard:
            yield f"Only shard {header.shard} of the cases ran"
        if header.where:
            yield f"Only the cases with {' and '.join(header.where)} ran"
        for backend, keywords in header.unused_keywords.items():
            yield f"{backend} was never given {', '.join(keywords)}: --suite features tests that"
        totals = Counter(result.backend for result in results)
        if not (totals and all(origin_of(backend).is_users_code for backend in totals)):
            # Backends of another device go last. They are expected, and would hide a backend that a setting turned off.
            elsewhere = [name for name, reason in header.unavailable.items() if "and the device is" in reason]
            others = [name for name in header.unavailable if name not in elsewhere]
            for reason, names in group_by(others, lambda name: header.unavailable[name]).items():
                yield f"unavailable: {', '.join(names)} ({reason})"
            if elsewhere:
                yield f"unavailable: {', '.join(elsewhere)} (for other devices than {header.environment.device})"
        for backend, reasons in sorted(self._skip_reasons.items()):
            line = f"{backend} did not execute {reasons.total():,} of {totals[backend]:,} checks"
            reason = textwrap.shorten(reasons.most_common(1)[0][0], 72, placeholder="...")
            how_often = "most often" if len(reasons) > 1 else "because"
            yield Quoting.of(f"{line}, {how_often}: ", reason) if reason else line

    def _backends_section(self) -> Section:
        present = {status for tally in self.backends.values() for status in tally.statuses}
        order = ("pass", "less severe", "known", *FAILURES, "no verdict", "unsupported", "out_of_memory")
        statuses = [name for name in order if name in present or name in ("pass", "known", "fail", "unsupported")]
        columns, rows = ["backend", *statuses, "budget used", "kernels"], []
        if has_failed := any(tally.verdicts[Verdict.FAILED] for tally in self.backends.values()):
            columns.append("fail the job")
        for name, tally in self.backends.items():
            used = "-" if tally.budget_used is None else f"{tally.budget_used:.2f}"
            rows.append([name, *(f"{tally.statuses[s]:,}" for s in statuses), used, ", ".join(tally.kernels) or "-"])
            if has_failed:
                rows[-1].append(f"{tally.verdicts[Verdict.FAILED]:,}")
        legend = []
        if kinds := {each.kind for result in self.run.results if result.is_less_severe for each in result.findings}:
            legend.append(f"less severe: right numbers, but {' or '.join(LESS_SEVERE[k] for k in sorted(kinds))}")
        if "known" in present:
            legend.append("known: wrong, and covered by a known issue")
        notes = [Item("; ".join(legend))] if legend else []
        return Section("Backends", columns, rows, notes, on_first_screen=not self._has_only_users_models)

    def _determinism_section(self) -> Section:
        answered, rows = (each for each in self.run.results if each.same_bits is not None), []
        for backend, results in sorted(group_by(answered, lambda each: each.backend).items()):
            by_kind = group_by(results, lambda each: case_of(each.case).problem.same_bits)
            rows.append([backend, *(_same_bits_cell(by_kind.get(kind, [])) for kind in COMPARISONS)])
        columns = ["backend", *COMPARISONS.values()]
        return Section("Determinism: do the bits stay the same?", columns, rows, on_first_screen=len(rows) == 1)

    def _known_issues_section(self) -> Section:
        header, seen, items = self.run.header, dict[str, list[Result]](), []
        for result in self.run.results:
            for name in {finding.known for finding in result.findings if finding.known}:
                seen.setdefault(name, []).append(result)
        for name, results in sorted(seen.items()):
            title = f"{name}: {format_checks(len(results))} on {', '.join(sorted({each.backend for each in results}))}"
            unguarded = {(each.case, each.backend) for each in results if each.guard is None}
            fixed: Counter[str] = Counter()
            for verdict in self.judgement.guards:
                fixed[verdict.guard] += sum((case, verdict.backend) in unguarded for case in verdict.fixes)
            if most := max(fixed.values(), default=0):
                best = " or ".join(sorted(guard for guard, count in fixed.items() if count == most))
                title += f"; {best} fixes {most:,} of the {len(unguarded):,} unguarded"
            smallest = min(results, key=size)
            description = header.issues[name].description if name in header.issues else []
            items.append(Item(title, [*description, f"rerun: {smallest.rerun or header.command(smallest)}"]))
        # An issue looks fixed only if every check that had it in the baseline, and is in this run, now passes.
        for old, checks in group_by(self.judgement.checks, lambda check: check.before and check.before.known).items():
            if old and old not in seen and all(check.result.status == "pass" for check in checks):
                passed = f"the run passed the {format_checks(len(checks))} that it failed in the baseline"
                items.append(Item(f"{old}: looks fixed, since {passed}"))
        return Section("Known issues", items=items, on_first_screen=True)

    def baseline_sections(self) -> Iterator[Section]:
        judgement, header = self.judgement, self.run.header
        if not self.baseline:
            return
        moved = moved_references(self.baseline.header, header)
        warnings = [Item(f"warning: {_WARNINGS[what]}", [f"such as {cases[0]}"]) for what, cases in moved.items()]
        warnings += [Item(f"warning: {_WARNINGS[key]}") for key in ("harness", "platform") if key in self.environment]
        rows = [[name, *values] for name, values in self.environment.items()]
        yield Section("Environment", ["what", "baseline", "now"], rows, warnings, on_first_screen=True)

        line = "; ".join(f"{change.title}: {count:,}" for change, count in judgement.changes.items())
        if judgement.changes.keys() <= {Change.STILL_FAILING, Change.MISSING}:
            line = f"{format_checks(len(self.run.results))}, each as in the baseline" + (f" ({line})" if line else "")
        yield Section("Against the baseline", items=[Item(line)], on_first_screen=True)

        rows = [[now.guard, now.backend, then.word, now.word] for then, now in judgement.guard_changes]
        is_named = Change.GUARD_VERDICT.value in header.fail_on
        columns = ["guard", "backend", "baseline", "now"]
        yield Section(Change.GUARD_VERDICT.title, columns, rows, on_first_screen=is_named)

    def _cause_sections(self, *, failing: bool) -> Iterator[Section]:
        """Each change has a section for the causes that fail the job, and one for those that do not."""
        groups = group_by((c for c in self.causes if c.example.fails_the_job == failing), lambda cause: cause.change)
        for change in (None, *Change):
            causes = groups.get(change, [])
            if change:
                title = f"{change.title}: {format_checks(sum(len(cause.members) for cause in causes))}"
            elif failing:
                title = "Failures"
            else:  # Known issues have a section of their own.
                title, causes = "Failures that do not count", [c for c in causes if not c.example.result.known]
            notable = change in (None, Change.FIXED, Change.NEW_FAILURE, Change.WORSE)
            notable |= change is Change.KERNEL and any(cause.example.result.model for cause in causes)
            yield Section(title, items=cause_items(causes, self.run.header), on_first_screen=notable and not failing)

    def brief_sections(self) -> list[Section]:
        """Returns what the terminal's first screen has besides the failures."""
        brief = [*(each for each in self.sections if each.on_first_screen), brief_guards_section(self.judgement)]
        return [each for each in brief if each.rows or each.items]

    def shrink_command(self, run_path: Path | None = None) -> str | None:
        """Returns a `shrink` command for the stored run or else its first failure, or None if nothing new fails."""
        examples = [cause.example for cause in self.causes]
        failed = [check.result for check in examples if check.fails_the_job and check.result.findings]
        failed = [each for each in failed if not each.model or any(finding.call for finding in each.findings)]
        if not failed:
            return None
        if run_path:
            return shlex.join(["sdpa-harness", "shrink", str(run_path)])
        options = [pair for pair in self.run.header.options(failed[0]) if pair != ("guard", "none")]
        words = (word for name, value in options for word in (f"--{name}", value))
        return shlex.join(["sdpa-harness", "shrink", failed[0].reproducer or failed[0].case, *words])


def overall_outcome(reports: Sequence[RunReport], gaps: Sequence[str] = ()) -> Outcome:
    """`gaps` say which runs are missing."""
    if not reports:
        return Outcome(2, "there is no run to report on")
    if len(reports) == 1 and not gaps:
        return reports[0].outcome
    counts = ", ".join(f"{n} {word}" for word, n in Counter(report.word for report in reports).items())
    if gaps:
        return Outcome(2, f"not all that was asked for ran; of the runs that are here: {counts}")
    return Outcome(max(report.outcome.exit_code for report in reports), f"of {len(reports)} runs, {counts}")


def _same_bits_cell(results: list[Result]) -> str:
    if differing := sorted({case_of(each.case).problem.dtype for each in results if not each.same_bits}):
        return f"no ({', '.join(differing)})"
    return "yes" if results else "-"


def _status_column(result: Result) -> str:
    if result.is_less_severe:
        return "less severe"
    if result.known:
        return "known"
    return "no verdict" if result.failed_outside_kernel else result.status
