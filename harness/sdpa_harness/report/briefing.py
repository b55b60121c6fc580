"""Says what a reviewer must know of one run or a matrix of runs: what broke, what is newly accepted, and the verdict.

The pull request's comment and the terminal both start with this.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from sdpa_harness.guard_specs import specs_of
from sdpa_harness.origins import origin_of
from sdpa_harness.report.causes import (
    Cause,
    count_in_words,
    evidence,
    format_checks,
    format_modules,
    group_by,
    number_repeats,
    with_message,
)
from sdpa_harness.report.sections import Item, Quoting, Section, first_items, shorten
from sdpa_harness.report.summary import RunReport, Summary, overall_outcome
from sdpa_harness.results.judge import Change, JudgedCheck, Verdict
from sdpa_harness.results.records import EXECUTED
from sdpa_harness.results.runs import REPORT_FILES

MAX_LINES = 35  # This is the height of the first screen. In a log, five lines of progress come before it.
_ALL = 1000
# These limits are tried in turn until the summary fits the screen. Each tuple limits the causes (groups of similar
# failures), the causes that show an example, and the items of every other section.
_SCREEN_LIMITS = (
    *((_ALL, _ALL, _ALL), (_ALL, _ALL, 8), (_ALL, 3, 6), (_ALL, 2, 5), (_ALL, 1, 3)),
    *((6, 1, 3), (4, 1, 2), (2, 1, 1), (1, 1, 1), (1, 1, 0), (1, 0, 0)),
)
_LIMITS_WITH_A_MODEL = (6, 3, 8)  # A user's model and patch get their answers, even if those need more than a screen.
# A platform's verdict on a guard is the first of these that any of its backends has.
_GUARD_VERDICTS = ("mixed", "needed", "harmful", "ineffective", "inconclusive", "not needed", "idle", "untested")
_PLAINER = {"idle": "idle (it changes no call)", "mixed": "needed but also harmful"}
_IN_THE_BASELINE = {
    Change.WORSE: "failed less badly in the baseline",
    Change.OTHER_FAILURE: "failed in another way in the baseline",
    Change.STILL_FAILING: "failed in the baseline too",
}


class Briefing:
    """`gaps` say which runs are missing."""

    def __init__(self, reports: Sequence[RunReport], gaps: Sequence[str] = ()) -> None:
        self.outcome, self._gaps = overall_outcome(reports, gaps), gaps
        names = number_repeats(map(_name, reports))
        self.runs = dict(sorted(zip(names, reports, strict=True), key=lambda pair: -pair[1].outcome.exit_code))
        self.is_matrix = len(reports) > 1
        self._accepted = sum(each.accepted for each in reports)
        self.rule_changes = list(dict.fromkeys(line for each in reports for line in each.run.header.base_changes))

    @property
    def headline(self) -> str:
        if self._accepted and not self.outcome.exit_code:
            return f"ACCEPTS {format_checks(self._accepted)} that would fail"
        return "RULES CHANGED" if self.rule_changes and not self.outcome.exit_code else self.outcome.word

    @cached_property
    def sections(self) -> list[Section]:
        """What a reviewer must see, the most important first. There are none if all is well."""
        missing = list(self._gaps)
        if self.is_matrix or missing:  # Otherwise the verdict says it.
            missing += [f"{name}: {each.outcome.verdict}" for name, each in self.runs.items() if _needs_verdict(each)]
        broken, accepted = self._causes(newly_accepted=False), self._causes(newly_accepted=True)
        sections = [
            Section("What broke", items=broken, urgent=True),
            Section("It may only lack a declaration", items=self._declarations()),
            Section("Newly accepted, although it would fail on the base branch", items=accepted, urgent=True),
            Section("This change edits the rules that judge it", items=list(map(Item, self.rule_changes))),
            Section("No verdict" if self.outcome.exit_code == 2 else "Also", items=list(map(Item, missing))),
        ]
        return [section for section in sections if section.items]

    def _declarations(self) -> list[Item]:
        failed = (check.result for each in self.runs.values() for check in each.judgement.checks if check.fails_the_job)
        suggested = sorted((each for each in failed if each.declaration), key=lambda each: len(each.declaration or ""))
        longest = {each.backend: each.declaration or "" for each in suggested}
        return [Item(Quoting.of(f"if {backend} is meant so, add ", text)) for backend, text in longest.items()]

    def _causes(self, *, newly_accepted: bool) -> list[Item]:
        """Runs and backends that fail in the same way under the same condition share an item."""
        found = [
            (name, cause)
            for name, report in self.runs.items()
            for cause in report.causes
            if (cause.example.is_newly_accepted if newly_accepted else cause.example.fails_the_job)
        ]
        found.sort(key=lambda pair: pair[1].importance())
        items, seen = [], set[tuple[str, str | None]]()
        for alike in group_by(found, lambda pair: pair[1].identity).values():
            targets = {(backend, cause.group.guard) for _, cause in alike for backend in cause.group.backends}
            # One bug often shows in several ways, so a backend's further causes get less room.
            items.append(self._cause_item(alike, is_minor=targets <= seen))
            seen |= targets
        return sorted(items, key=lambda item: item.is_minor)

    def _cause_item(self, alike: list[tuple[str, Cause]], *, is_minor: bool) -> Item:
        name, cause = alike[0]
        report, members = self.runs[name], [check for _, each in alike for check in each.members]
        where = report.platform_in_words
        if self.is_matrix:
            where = format_modules([name for name, _ in alike], separator="; ")
        remark = f"{count_in_words(members)} on {where}"
        if cause.example.verdict is Verdict.FAIL_ON and cause.change:
            remark += f", which --fail-on {cause.change.value} names"
        elif not cause.example.is_newly_accepted and cause.change in _IN_THE_BASELINE:
            remark += f", which {_IN_THE_BASELINE[cause.change]}"
        elif all(check.before and check.before.status == "pass" for check in members) and report.baseline:
            then, now = report.environment.get("torch", ("", ""))
            remark += ", which passed in the baseline" + (f" with torch {then}" if then != now else "")
        lines = [*filter(None, evidence(cause.example)), *_remedies(report, cause)]
        lines = [*lines[: 2 if self.is_matrix else 3], f"rerun: {_command(report, cause.example)}"]
        backends = [backend for _, each in alike for backend in each.group.backends]
        title = cause.group._replace(backends=backends).title(cause.what)
        return Item(with_message(title, cause.example.result) if is_minor else title, lines, remark, is_minor)

    @cached_property
    def matrix(self) -> Section:
        backends = sorted({backend for report in self.runs.values() for backend in report.backends})
        rows = [
            [name, *(_cell(report, backend) for backend in backends), report.word] for name, report in self.runs.items()
        ]
        return Section("Platforms", ["platform", *backends, "verdict"], rows)

    def verdict(self) -> Iterator[str]:
        """Yields the verdict, and after a passing one the news that would otherwise stay folded away."""
        reports = list(self.runs.values())
        if self.outcome.exit_code or not reports:
            yield self.outcome.verdict
            return
        where = format_modules(list(self.runs), separator="; ") if self.is_matrix else reports[0].platform_in_words
        yield self.outcome.verdict if self.is_matrix and self.sections else f"{self.outcome.verdict}, on {where}"
        declared = (each for report in reports for each in report.run.header.conventions.items())
        for backend, conventions in dict.fromkeys(declared):
            if origin_of(backend).is_users_code:
                yield f"{backend} is judged by what it declares: {conventions}"
        if not any(report.ran_on_a_gpu for report in reports):
            yield "No GPU kernel ran"
        if fixed := sum(report.judgement.changes.get(Change.FIXED, 0) for report in reports):
            yield f"This fixes {format_checks(fixed)} that failed in the baseline"
        advice: dict[str, dict[str, list[str]]] = {}  # For each guard and verdict, these are the platforms.
        for name, report in self.runs.items():
            own = [each for each in report.judgement.guards if _is_users(each.guard, report)]
            for guard, verdicts in group_by(own, lambda each: each.guard).items():
                word = min((each.word for each in verdicts), key=_GUARD_VERDICTS.index)
                where = name if self.is_matrix else report.run.header.environment.platform
                advice.setdefault(guard, {}).setdefault(word, []).append(where)
        for guard, places in advice.items():
            said = [f"{_PLAINER.get(word, word)} on {format_modules(places[word], separator='; ')}" for word in places]
            yield f"The workaround {guard} is {', and '.join(said)}"

    def whole_report(self) -> Summary:
        sections = [replace(each, urgent=True) for each in self.sections]
        if not self.is_matrix:
            (report,) = self.runs.values()
            return Summary(self.outcome, list(report.context()), [*sections, *report.sections])
        sections.append(self.matrix)
        for name, report in self.runs.items():
            sections += [Section(name, items=list(map(Item, report.context()))), *report.sections]
        return Summary(self.outcome, [], sections)

    def first_screen(self, run_path: Path | None = None, page: Path | None = None) -> Summary:
        """`run_path` is where the worst run is stored, and `page` is the folder of the HTML report, if they exist."""
        report = next(iter(self.runs.values()))
        where = f"open {page / REPORT_FILES['html']}" if page else "--out DIR writes an HTML page"
        steps = [f"for more: {where}, and --details prints it all"]
        if shrink := report.shrink_command(run_path):
            steps.insert(0, f"to find the trigger: {shrink}")
        context, brief = ([], []) if self.is_matrix else (list(map(Item, report.context())), report.brief_sections())
        has_a_model = report.of_users_models and not self.is_matrix
        for causes, examples, others in [_LIMITS_WITH_A_MODEL] if has_a_model else _SCREEN_LIMITS:
            kept = [replace(shorten(each, causes, examples), urgent=True) for each in self.sections]
            kept += [self.matrix] if self.is_matrix else [shorten(each, others) for each in brief if others]
            lines = [item.title for item in first_items(context, max(others, 2))]
            if len(lines) + sum(each.height for each in kept) + 2 + len(steps) <= MAX_LINES:
                break
        return Summary(self.outcome, lines, kept, steps)


def _name(report: RunReport) -> str:
    environment, label = report.run.header.environment, report.run.header.label
    return f"{label} ({environment.platform})" if label else environment.title


def _command(report: RunReport, check: JudgedCheck) -> str:
    """The command for an accepted failure leaves out the rules that excuse it, or it would show nothing."""
    result, header = check.result, report.run.header
    if check.is_newly_accepted and result.is_wrong and not (result.rerun or "").startswith("pytest"):
        issues = ["none"] if any(finding.known for finding in result.findings) else []
        return msgspec.structs.replace(header, baseline="none", known_issues=issues).command(result)
    return result.rerun or header.command(result)


def _needs_verdict(report: RunReport) -> bool:
    """Returns whether the run is incomplete, or has failed for a reason that no check shows."""
    has_a_cause = any(cause.example.fails_the_job for cause in report.causes)
    return report.outcome.exit_code == 2 or (report.outcome.exit_code == 1 and not has_a_cause)


def _is_users(guard: str, report: RunReport) -> bool:
    return guard == report.run.header.gate or any(spec.is_users_code for spec in specs_of(guard))


def _remedies(report: RunReport, cause: Cause) -> Iterator[str]:
    """Names the guard that fixes most of the cause's unguarded checks, unless it fixes only a few by chance."""
    unguarded = [check.result for check in cause.members if not check.result.guard]
    fixes = Counter(guard for result in unguarded for guard in result.fixed_by)
    keys = {(result.case, result.backend) for result in unguarded}
    for verdict in report.judgement.guards:
        fixes[verdict.guard] += sum((case, verdict.backend) in keys for case in verdict.fixes)
    for guard, count in fixes.most_common(1):
        if count and 2 * count >= len(unguarded):
            how_many = "this" if count == len(unguarded) else f"{count:,} of {format_checks(len(unguarded))}"
            yield f"the workaround {guard} fixes {how_many}"


def _cell(report: RunReport, backend: str) -> str:
    if backend not in report.backends:
        return "-"
    checks = [check for check in report.judgement.checks if check.result.backend == backend]
    verdicts = report.backends[backend].verdicts
    if failed := verdicts[Verdict.FAILED] + verdicts[Verdict.FAIL_ON]:
        return f"{failed:,} FAILED"
    if verdicts[Verdict.NO_VERDICT]:
        return "no verdict"
    if accepted := sum(check.is_newly_accepted for check in checks):
        return f"{accepted:,} accepted"
    return "ok" if any(check.result.status in EXECUTED for check in checks) else "not run"
