"""What a report says, apart from how the terminal or Markdown shows it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sdpa_cases.suites.regressions import names_of, reports
from sdpa_harness.report import coverage
from sdpa_harness.report.grouping import Group, group_results, short_reason, size
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.baseline import Baseline, Change
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.known_issues import KnownIssue
from sdpa_harness.results.policy import Outcome, Policy
from sdpa_harness.results.records import FAILURES, Result, Run

MAX_ITEMS = 20  # in a section
LOG_LINES = 6
_COVERING_SUITES = ("pr", "nightly")


@dataclass(frozen=True)
class Summary:
    outcome: Outcome
    context: list[str]
    sections: list[Section] = field(default_factory=list)


def printable(text: str) -> str:
    """A kernel's words must not move the cursor or recolour the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def summarize(run: Run, policy: Policy, outcome: Outcome) -> Summary:
    sections = [
        _backends(run),
        _declined(run),
        *([coverage.overview(coverage.coverage_of_run(run))] if run.header.suite in _COVERING_SUITES else []),
        _guards(run),
        _known_issues(run, policy.known_issues),
        *_failures(run, policy),
        *([changes(run, policy.baseline)] if policy.baseline else []),
    ]
    return Summary(outcome, _context(run, policy), [section for section in sections if section.rows or section.items])


def failure_lines(result: Result) -> list[str]:
    lines = [finding.message for finding in result.findings] or [f"{result.status}: {result.reason}"]
    lines += [f"| {line}" for line in (result.log or "").splitlines()[-LOG_LINES:] if line.strip()]
    return [*lines, *report_lines(result.case), *([f"rerun: {result.rerun}"] if result.rerun else [])]


def report_lines(case_id: str) -> list[str]:
    """Where a case holds the trigger of a reported fault."""
    named = {name: reports()[name] for name in names_of(case_id)}
    return [f"the case of {name}: {each.fault}. {each.link or ''}".rstrip() for name, each in named.items()]


def _context(run: Run, policy: Policy) -> list[str]:
    header, environment, baseline = run.header, run.header.environment, policy.baseline
    chosen = f"suite {header.suite}" if header.suite else "chosen cases"
    shard = f", shard {header.shard}" if header.shard else ""
    lines = [f"{chosen}{shard} on {environment.device} ({environment.platform}), torch {environment.torch}"]
    if baseline:
        old = baseline.header.environment
        other = "" if old.platform == environment.platform else f" on another platform, {old.platform}"
        lines.append(f"baseline: {baseline.path}, recorded with torch {old.torch}{other}")
    else:
        lines.append(f"no baseline for {environment.platform} is in use")
    if policy.gate:
        lines.append(f"gate: only the checks as they would ship with {policy.gate} decide")
    return lines + [f"{backend} is judged by its own conventions: {how}" for backend, how in header.conventions.items()]


def _checks(count: int) -> str:
    return f"{count:,} check{'' if count == 1 else 's'}"


def _capped(items: list[Item]) -> list[Item]:
    hidden = len(items) - MAX_ITEMS
    return items if hidden <= 0 else [*items[:MAX_ITEMS], Item(f"and {hidden:,} more groups, all in results.jsonl")]


def _by_backend(results: Iterable[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in results:
        found.setdefault(result.backend, []).append(result)
    return dict(sorted(found.items()))


def _backends(run: Run) -> Section:
    def column(result: Result) -> str:
        return "known" if result.known else result.status

    present = {"pass", "known", "fail", "unsupported", *map(column, run.results)}
    counted = [name for name in ("pass", "known", *FAILURES, "unsupported", "out_of_memory") if name in present]
    rows = []
    for backend, results in _by_backend(run.results).items():
        counts = Counter(map(column, results))
        ratios = [result.ratio for result in results if result.status == "pass" and result.ratio is not None]
        kernels = ", ".join(sorted({result.kernel for result in results if result.kernel})) or "-"
        rows.append(
            [backend, *(f"{counts[name]:,}" for name in counted), f"{max(ratios):.2f}" if ratios else "-", kernels]
        )
    missing: dict[str, list[str]] = {}
    for backend, reason in run.header.unavailable.items():
        missing.setdefault(reason, []).append(backend)
    notes = [Item(f"unavailable: {', '.join(names)} ({reason})") for reason, names in missing.items()]
    return Section("Backends", ["backend", *counted, "budget used", "kernels"], rows, notes)


def _declined(run: Run) -> Section:
    items = []
    declined = (result for result in run.results if result.reason and result.backend not in run.header.unavailable)
    for backend, results in _by_backend(declined).items():
        reasons = Counter(map(short_reason, results))
        lines = [f"{count:,}: {reason}" for reason, count in reasons.most_common(5)]
        items.append(Item(f"{backend}: {_checks(len(results))}", lines))
    return Section("Not executed, by commonest reason", items=items)


def _guards(run: Run) -> Section:
    rows = [
        [
            each.guard,
            each.backend,
            each.word,
            *(f"{count:,}" for count in (each.pairs, each.mends, each.fails_to_mend, each.breaks, each.moves)),
        ]
        for each in guard_verdicts(run)
    ]
    title = f"Guards, on the suite {run.header.suite}" if run.header.suite else "Guards, on the chosen cases"
    return Section(title, ["guard", "backend", "verdict", "pairs", "mends", "misses", "breaks", "moves"], rows)


def _known_issues(run: Run, issues: Sequence[KnownIssue]) -> Section:
    items = []
    for issue in issues:
        if seen := [result for result in run.results if any(each.known == issue.id for each in result.findings)]:
            title = f"{issue.id}: {_checks(len(seen))} on {', '.join(_by_backend(seen))}"
            lines = [issue.explanation, issue.link, f"rerun: {min(seen, key=size).rerun}"]
            items.append(Item(title, [line for line in lines if line]))
        elif spared := sum(result.guard is None and issue.could_show_in(result) for result in run.results):
            items.append(Item(f"{issue.id}: looks fixed, since it spared the {_checks(spared)} that it covers"))
    return Section("Known issues", items=items)


def _failures(run: Run, policy: Policy) -> list[Section]:
    def label(result: Result) -> str:
        findings = [finding for finding in result.findings if not finding.known] or result.findings
        kinds = ", ".join(sorted({finding.kind for finding in findings})) or result.status
        where = " in gradients" if findings and all(each.tensor not in (None, "out") for each in findings) else ""
        excuse = policy.excuse(result)
        return kinds + where + (f" ({excuse})" if excuse else "")

    def section(title: str, results: list[Result]) -> Section:
        return Section(title, items=_capped([_item(group) for group in group_results(results, run.results, label)]))

    excused = [
        result for result in run.results if result.status in FAILURES and not result.known and policy.excuse(result)
    ]
    return [
        section("Failures that do not count", excused),
        section("Failures", list(filter(policy.blames, run.results))),
    ]


def _item(group: Group) -> Item:
    return Item(f"{group.title}: {_checks(group.count)}", failure_lines(group.example))


def changes(run: Run, baseline: Baseline) -> Section:
    found: dict[Change | None, list[Result]] = {}
    for result in run.results:
        change = baseline.change(result)
        unaccounted = change is Change.ADDED and result.status in FAILURES and not result.known
        found.setdefault(Change.NEW_FAILURE if unaccounted else change, []).append(result)
    items = []
    for change in Change:
        if change is Change.ADDED and change in found:
            items.append(Item(f"{change.value}: {_checks(len(found[change]))}"))
        elif change in found:
            groups = group_results(found[change], run.results, lambda result: result.status)
            lines = [f"{group.title}: {_checks(group.count)}, such as {group.example.case}" for group in groups]
            items.append(Item(f"{change.value}: {_checks(len(found[change]))}", lines[:MAX_ITEMS]))
    return Section("Against the baseline", items=items or [Item(f"no change in {_checks(len(run.results))}")])
