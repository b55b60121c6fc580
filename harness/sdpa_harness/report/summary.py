"""Puts a judgement into words, apart from how the terminal, Markdown or the page shows them.

Says what a run did not test, so that a green one is not taken for more than it is.

Cuts a review down to one screen: what was tested and what was not, the causes, the verdict, and what to do next.
"""

import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sdpa_cases.suites import COVERING
from sdpa_harness.report import coverage
from sdpa_harness.report.causes import causes, checks, items
from sdpa_harness.report.grouping import short_reason, size
from sdpa_harness.report.guards import guards_section, guards_that_matter, model_sections
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.judge import (
    Change,
    Judged,
    Judgement,
    Outcome,
    Verdict,
    environment_changes,
    moved_references,
)
from sdpa_harness.results.records import EXECUTED, FAILURES, LESSER, Result, Run, family_of
from sdpa_harness.results.runs import REPORT_FILES

_REPLAYS = {
    "graph": "of one captured graph",
    "eager": "eager calls on the same buffers, since this device has no graphs",
}
_WARNINGS = {
    "inputs": "the generated values have changed, so equal ids are no longer equal cases",
    "math": "torch's MATH backend in float64 gives other answers",
    "harness": "the harness's versions differ, so a change may come from its suites or budgets",
    "platform": "the baseline comes from another platform",
}


class Summary(NamedTuple):
    outcome: Outcome
    context: list[str]
    sections: Sequence[Section] = ()
    next_steps: Sequence[str] = ()


class BackendTally(NamedTuple):
    checks: list[Judged]
    verdicts: Counter[Verdict]
    kernels: list[str]
    budget_used: float | None  # This is the largest share of its budget that a passing check used.


class Review:
    """A judged run and all that is said about it. Reports take one for each platform."""

    def __init__(self, judgement: Judgement) -> None:
        self.judgement, self.run, self.baseline = judgement, judgement.run, judgement.baseline
        self.outcome, self.causes, self.not_tested = judgement.outcome, causes(judgement), not_tested(judgement.run)
        self.environment = environment_changes(self.baseline.header, self.run.header) if self.baseline else {}

    @cached_property
    def backends(self) -> dict[str, BackendTally]:
        """A required backend has a tally even if it has no check, since that is what makes the run incomplete."""
        by_name: dict[str, list[Judged]] = {name: [] for name in self.run.header.required}
        for check in self.judgement.checks:
            by_name.setdefault(check.result.backend, []).append(check)
        tallies = {}
        for name, own in sorted(by_name.items()):
            kernels = sorted({each.result.kernel for each in own if each.result.kernel})
            ratios = [each.result.ratio or 0 for each in own if each.result.status == "pass"]
            tallies[name] = BackendTally(own, Counter(each.verdict for each in own), kernels, max(ratios, default=None))
        return tallies

    @cached_property
    def coverages(self) -> list[coverage.Coverage]:
        return coverage.coverage_of_run(self.run)

    @cached_property
    def details(self) -> list[Section]:
        """The sections that the page has no part of its own for."""
        sections = [declined_section(self.run), *model_sections(self.run), guards_section(self.judgement)]
        sections += [_known_issues(self), *_against_the_baseline(self)]
        return [each for each in sections if each.rows or each.items]

    @cached_property
    def summary(self) -> Summary:
        sections = [_backends(self), Section("Not tested", items=list(map(Item, self.not_tested)), at_a_glance=True)]
        sections += [coverage.overview(self.coverages)] if self.run.header.suite in COVERING else []
        sections += [*self.details, *_cause_sections(self)]
        return Summary(self.outcome, self.context, [each for each in sections if each.rows or each.items])

    @property
    def context(self) -> list[str]:
        header, environment = self.run.header, self.run.header.environment
        chosen = f"suite {header.suite}" if header.suite else "chosen cases"
        chosen += f" where {' and '.join(header.where)}" if header.where else ""
        chosen += f", shard {header.shard}" if header.shard else ""
        lines = [f"{chosen} on {environment.device} ({environment.platform}), torch {environment.torch}"]
        if environment.variables:
            lines[0] += f", with {' '.join(environment.variables)}"
        if arithmetic := environment.details.get("arithmetic"):
            lines.append(f"the error budget allows for this platform's arithmetic: {arithmetic}")
        if old := self.baseline:
            lines.append(f"baseline: {old.path}, recorded with torch {old.header.environment.torch}")
        else:
            lines.append(f"no baseline for {environment.platform} is in use")
        if header.gate:
            lines.append(f"gate: only the checks as they would ship with {header.gate} decide")
        for how, count in sorted(Counter(result.replay for result in self.run.results if result.replay).items()):
            lines.append(f"replays, in {checks(count)}: {_REPLAYS.get(how, how)}")
        if header.repeat:
            lines.append(f"each check made {header.repeat:,} further calls, in search of races")
        return lines + [f"{name} is judged by its own conventions: {how}" for name, how in header.conventions.items()]


def overall(reviews: Sequence[Review]) -> Outcome:
    worst = max((review.outcome for review in reviews), key=lambda outcome: outcome.exit_code)
    if len(reviews) == 1:
        return worst
    words = Counter(review.outcome.word for review in reviews)
    return Outcome(worst.exit_code, f"of {len(reviews)} runs, " + ", ".join(f"{n} {word}" for word, n in words.items()))


def _column(result: Result) -> str:
    if result.is_lesser:
        return "lesser"
    return "known" if result.known else "no verdict" if result.is_unjudged else result.status


def _backends(review: Review) -> Section:
    results, tallies = review.run.results, review.backends
    present = set(map(_column, results))
    every = ("pass", "lesser", "known", *FAILURES, "no verdict", "unsupported", "out_of_memory")
    counted = [name for name in every if name in present or name in ("pass", "known", "fail", "unsupported")]
    last = ["fail the job"] if any(each.verdicts[Verdict.BLAMED] for each in tallies.values()) else []
    rows = []
    for name, tally in tallies.items():
        counts = Counter(_column(each.result) for each in tally.checks)
        used = "-" if tally.budget_used is None else f"{tally.budget_used:.2f}"
        rows.append([name, *(f"{counts[each]:,}" for each in counted), used, ", ".join(tally.kernels) or "-"])
        rows[-1] += [f"{tally.verdicts[Verdict.BLAMED]:,}"] if last else []
    lesser = sorted({finding.kind for result in results if result.is_lesser for finding in result.findings})
    meanings = [f"lesser: right numbers, but {' or '.join(LESSER[kind] for kind in lesser)}"] if lesser else []
    meanings += ["known: wrong, by a described fault"] if "known" in present else []
    legend = [Item("; ".join(meanings))] if meanings else []
    return Section("Backends", ["backend", *counted, "budget used", "kernels", *last], rows, legend, at_a_glance=True)


def _known_issues(review: Review) -> Section:
    header, seen = review.run.header, dict[str, list[Result]]()
    for result in review.run.results:
        for name in {finding.known for finding in result.findings if finding.known}:
            seen.setdefault(name, []).append(result)
    listed = []
    for name, results in sorted(seen.items()):
        title = f"{name}: {checks(len(results))} on {', '.join(sorted({each.backend for each in results}))}"
        unguarded = {(each.case, each.backend) for each in results if each.guard is None}
        mended = Counter(
            each.guard for each in review.judgement.guards for case in each.mends if (case, each.backend) in unguarded
        )
        if most := max(mended.values(), default=0):
            best = " or ".join(sorted(guard for guard, count in mended.items() if count == most))
            title += f"; {best} mends {most:,} of the {len(unguarded):,} unguarded"
        smallest, description = min(results, key=size), header.issues[name].description if name in header.issues else []
        listed.append(Item(title, [*description, f"rerun: {smallest.rerun or header.command(smallest)}"]))
    # An issue looks fixed only if each of its checks that the run has was seen to pass.
    earlier: dict[str, list[bool]] = {}
    for check in review.judgement.checks:
        if check.before and check.before.known and check.before.known not in seen:
            earlier.setdefault(check.before.known, []).append(check.result.status == "pass")
    for name in (name for name, passes in earlier.items() if all(passes)):
        spared = checks(len(earlier[name]))
        listed.append(Item(f"{name}: looks fixed, since it spared the {spared} that it failed in the baseline"))
    return Section("Known issues", items=listed, at_a_glance=True)


def _against_the_baseline(review: Review) -> list[Section]:
    judgement, header = review.judgement, review.run.header
    if not review.baseline:
        return []
    moved = moved_references(review.baseline.header, header)
    warnings = [Item(f"warning: {_WARNINGS[what]}", [f"such as {cases[0]}"]) for what, cases in moved.items()]
    warnings += [Item(f"warning: {_WARNINGS[what]}") for what in ("harness", "platform") if what in review.environment]
    facts = [[name, *values] for name, values in review.environment.items()]
    blamed = Counter(check.change for check in judgement.checks if check.verdict is Verdict.BLAMED)
    rows = []
    for change, count in judgement.changes.items():
        failing = count if change.value in header.fail_on else blamed[change]
        rows.append([change.title, f"{count:,}", f"{failing:,}" if failing else "-"])
    is_unchanged = judgement.changes.keys() <= {Change.STILL_FAILING, Change.MISSING}
    notes = [Item(f"{checks(len(review.run.results))}, each as in the baseline")] if is_unchanged else []
    is_named = Change.GUARD_VERDICT.value in header.fail_on
    guards = [[now.guard, now.backend, then.word, now.word] for then, now in judgement.guard_changes]
    return [
        Section("Environment", ["what", "baseline", "now"], facts, warnings, urgent=True),
        Section("Against the baseline", ["change", "count", "of which fail the job"], rows, notes, urgent=True),
        Section(Change.GUARD_VERDICT.title, ["guard", "backend", "baseline", "now"], guards, urgent=is_named),
    ]


def _cause_sections(review: Review) -> list[Section]:
    """Each change has a section for the causes that fail the job, and one for the others."""
    sections = []
    for urgent in (False, True):
        for change in (None, *Change):
            own = [each for each in review.causes if (each.change, each.example.fails_the_job) == (change, urgent)]
            own = [each for each in own if urgent or change or not each.example.result.known]
            title = "Failures" if urgent else "Failures that do not count"
            title = f"{change.title}: {checks(sum(len(each.members) for each in own))}" if change else title
            at_a_glance = change in (None, Change.FIXED, Change.NEW_FAILURE, Change.WORSE)
            sections.append(Section(title, items=items(own, review.run.header), urgent=urgent, at_a_glance=at_a_glance))
    return sections


_MAX_REASON = 72


def not_tested(run: Run) -> list[str]:
    header = run.header
    lines = _hardware(run)
    lines += [f"Only {header.reach} ran within {header.reach.limit}"] if header.reach else []
    lines += [f"Only shard {header.shard} of the cases ran"] if header.shard else []
    lines += [f"Only the cases with {' and '.join(header.where)} ran"] if header.where else []
    for backend, keywords in header.unused_keywords.items():
        lines.append(f"{backend} was never given {', '.join(keywords)}: --suite features tests that")
    return lines + _unavailable(run) + _declined(run)


def _hardware(run: Run) -> list[str]:
    environment, lines = run.header.environment, []
    if environment.is_stand_in:
        lines.append("No GPU kernel ran: the device is emulated, and only torch's host code is real")
    elif family_of(environment.platform) == "cpu":
        lines.append("No GPU kernel ran: this run was on the CPU")
    if interpreted := {each.backend for each in run.results if each.kernel and each.kernel.endswith("-interpreter")}:
        lines.append(f"{', '.join(sorted(interpreted))} ran in an interpreter: the source, not a compiled kernel")
    return lines


def _unavailable(run: Run) -> list[str]:
    backends = {result.backend for result in run.results}
    only_own_kernels = backends and all(":" in backend for backend in backends)
    missing: dict[str, list[str]] = {}
    for backend, reason in () if only_own_kernels else run.header.unavailable.items():
        missing.setdefault(reason, []).append(backend)
    # A backend that belongs to another device is no news, and must not push one that a switch keeps off out of view.
    reasons = sorted(missing, key=lambda reason: "and the device is" in reason)
    return [f"unavailable: {', '.join(missing[reason])} ({reason})" for reason in reasons]


def _reasons(run: Run) -> list[tuple[str, Counter[str]]]:
    reasons: dict[str, Counter[str]] = {}
    for result in run.results:
        if result.status not in EXECUTED and result.backend not in run.header.unavailable:
            reasons.setdefault(result.backend, Counter())[short_reason(result)] += 1
    return sorted(reasons.items())


def declined_section(run: Run) -> Section:
    items = [
        Item(
            f"{backend}: {checks(counts.total())}", [f"{count:,}: {reason}" for reason, count in counts.most_common(5)]
        )
        for backend, counts in _reasons(run)
    ]
    return Section("Not executed, by commonest reason", items=items)


def _declined(run: Run) -> list[str]:
    lines, totals = [], Counter(result.backend for result in run.results)
    for backend, counts in _reasons(run):
        share = f"{counts.total():,} of {totals[backend]:,}"
        why = "most often" if len(counts) > 1 else "because"
        reason = textwrap.shorten(counts.most_common(1)[0][0], _MAX_REASON, placeholder="...")
        lines.append(f"{backend} did not execute {share} checks" + f", {why}: {reason}" * bool(reason))
    return lines


MAX_LINES = 35  # In a log, five lines of progress come before them.
_ALL = 10**6
_ROWS_PER_ITEM = 4  # A table is cut later than a list, since its rows are the backends that ran.
# Ever shorter forms limit: the causes, those of them with an example, its lines, and the lines of other sections.
_FORMS = (
    *((_ALL, _ALL, _ALL, _ALL), (_ALL, _ALL, 4, 8), (_ALL, 3, 3, 6), (_ALL, 2, 3, 5), (_ALL, 1, 3, 3)),
    *((6, 1, 3, 3), (4, 1, 3, 2), (2, 1, 3, 1), (1, 1, 2, 1), (1, 0, 0, 1), (1, 0, 0, 0), (0, 0, 0, 0)),
)


def at_a_glance(review: Review) -> list[Section]:
    """Returns the sections that a reader needs before the verdict, with the causes of that verdict last."""
    sections = [each for each in review.summary.sections if each.at_a_glance and not each.urgent]
    brief = [*(cut(each, _ALL, 0, 0) for each in sections), guards_that_matter(review.judgement)]
    urgent = [each for each in review.summary.sections if each.urgent]
    return [each for each in brief if each.rows or each.items] + urgent


def first_screen(review: Review, run_path: Path | None, page: Path | None) -> Summary:
    """`run_path` is where the run is stored, and `page` the folder of its HTML report, if there are such."""
    whole, sections = review.summary, at_a_glance(review)
    shrink = shrink_command(review, run_path)
    where = f"open {page / REPORT_FILES['html']}" if page else "--out DIR writes an HTML page"
    steps = [*([f"to find the trigger: {shrink}"] if shrink else []), f"for more: {where}, and --details prints it all"]
    for listed, examples, lines, others in _FORMS:
        kept = [
            cut(each, listed, examples, lines) if each.urgent else cut(each, others, 0, 0)
            for each in sections
            if each.urgent or others
        ]
        context = [item.title for item in _first([Item(line) for line in whole.context], max(others, 2))]
        if len(context) + sum(each.height for each in kept) + 2 + len(steps) <= MAX_LINES:
            break
    return Summary(whole.outcome, context, kept, steps)


def shrink_command(review: Review, run_path: Path | None = None) -> str | None:
    """Returns the command for the whole stored run, or else for the first cause. It is None if nothing new fails."""
    blamed = (cause.example.result for cause in review.causes if cause.example.fails_the_job)
    if not (first := next((result for result in blamed if result.findings), None)):
        return None
    if run_path:
        return shlex.join(["sdpa-harness", "shrink", str(run_path)])
    options = [pair for pair in review.run.header.options(first) if pair != ("guard", "none")]
    words = (word for name, value in options for word in (f"--{name}", value))
    return shlex.join(["sdpa-harness", "shrink", first.reproducer or first.case, *words])


def cut(section: Section, most: int, examples: int, lines: int) -> Section:
    """Keeps each example's last line, which is the command that repeats it."""
    items = [
        replace(item, lines=[*item.lines[:-1][: lines - 1], *item.lines[-1:]] if at < examples else [])
        for at, item in enumerate(section.items)
    ]
    most_rows = max(2, _ROWS_PER_ITEM * most)
    most_rows += len(section.rows) == most_rows + 1  # The last row takes no more room than saying that it is left out.
    hidden = [Item(f"and {len(section.rows) - most_rows:,} more rows")] if section.rows[most_rows:] else []
    return replace(section, rows=section.rows[:most_rows], items=[*hidden, *_first(items, most)])


def _first(items: Sequence[Item], most: int) -> list[Item]:
    return list(items) if len(items) <= most + 1 else [*items[:most], Item(f"and {len(items) - most:,} more")]
