"""Decides what a report says, apart from how the terminal or Markdown shows it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sdpa_cases.suites import COVERING
from sdpa_harness.report import coverage
from sdpa_harness.report.changes import change_sections
from sdpa_harness.report.examples import checks, failure_label, failure_lines, grouped_items
from sdpa_harness.report.grouping import short_reason, size
from sdpa_harness.report.guards import guards_section, model_sections
from sdpa_harness.report.scope import not_tested
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.comparison import Comparison, compare
from sdpa_harness.results.policy import Outcome, Policy
from sdpa_harness.results.records import FAILURES, LESSER, CheckKey, Result, Run

NOT_TESTED = "Not tested"
_REPLAYS = {
    "graph": "of one captured graph",
    "eager": "eager calls on the same buffers, since this device has no graphs",
}


@dataclass(frozen=True)
class Summary:
    outcome: Outcome
    context: list[str]
    sections: list[Section] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Review:
    """A run and all that is said about it. Reports take one for each platform."""

    run: Run
    policy: Policy
    comparison: Comparison | None
    summary: Summary

    @classmethod
    def of(cls, run: Run, policy: Policy, cut_short: str | None = None) -> "Review":
        comparison = compare(policy.baseline, run) if policy.baseline else None
        return cls(
            run, policy, comparison, summarize(run, policy, policy.outcome(run, cut_short=cut_short), comparison)
        )


def overall(reviews: Sequence[Review]) -> Outcome:
    worst = max((review.summary.outcome for review in reviews), key=lambda outcome: outcome.exit_code)
    if len(reviews) == 1:
        return worst
    words = Counter(review.summary.outcome.word for review in reviews)
    return Outcome(worst.exit_code, f"of {len(reviews)} runs, " + ", ".join(f"{n} {word}" for word, n in words.items()))


def summarize(run: Run, policy: Policy, outcome: Outcome, comparison: Comparison | None = None) -> Summary:
    sections = [
        _backends(run, policy),
        Section(NOT_TESTED, items=[Item(line) for line in not_tested(run)], at_a_glance=True),
        _declined(run),
        *([coverage.overview(coverage.coverage_of_run(run))] if run.header.suite in COVERING else []),
        *model_sections(run),
        guards_section(run),
        _known_issues(run, policy),
        *(
            change_sections(run, policy.baseline, comparison, policy)
            if policy.baseline and comparison
            else _failures(run, policy)
        ),
    ]
    return Summary(outcome, _context(run, policy), [section for section in sections if section.rows or section.items])


def _context(run: Run, policy: Policy) -> list[str]:
    header, environment, baseline = run.header, run.header.environment, policy.baseline
    chosen = f"suite {header.suite}" if header.suite else "chosen cases"
    chosen += f" where {' and '.join(header.where)}" if header.where else ""
    shard = f", shard {header.shard}" if header.shard else ""
    lines = [f"{chosen}{shard} on {environment.device} ({environment.platform}), torch {environment.torch}"]
    if environment.variables:
        lines[0] += f", with {' '.join(environment.variables)}"
    if arithmetic := environment.details.get("arithmetic"):
        lines.append(f"the error budget allows for this platform's arithmetic: {arithmetic}")
    if baseline:
        old = baseline.header.environment
        lines.append(f"baseline: {baseline.path}, recorded with torch {old.torch}")
    else:
        lines.append(f"no baseline for {environment.platform} is in use")
    if policy.gate:
        lines.append(f"gate: only the checks as they would ship with {policy.gate} decide")
    for how, count in sorted(Counter(result.replay for result in run.results if result.replay).items()):
        lines.append(f"replays, in {checks(count)}: {_REPLAYS.get(how, how)}")
    if header.repeat:
        lines.append(f"each check made {header.repeat:,} further calls, in search of races")
    return lines + [f"{backend} is judged by its own conventions: {how}" for backend, how in header.conventions.items()]


def _by_backend(results: Iterable[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in results:
        found.setdefault(result.backend, []).append(result)
    return dict(sorted(found.items()))


def _backends(run: Run, policy: Policy) -> Section:
    def column(result: Result) -> str:
        if result.is_lesser:
            return "lesser"
        return "known" if result.known else "no verdict" if result.is_unjudged else result.status

    present = {"pass", "known", "fail", "unsupported", *map(column, run.results)}
    counted = [
        name
        for name in ("pass", "lesser", "known", *FAILURES, "no verdict", "unsupported", "out_of_memory")
        if name in present
    ]
    # A known issue or a declined call fails the job too, where it is a regression.
    rows, blamed = [], Counter(result.backend for result in run.results if policy.blames(result))
    for backend, results in _by_backend(run.results).items():
        counts = Counter(map(column, results))
        ratios = [result.ratio for result in results if result.status == "pass" and result.ratio is not None]
        kernels = ", ".join(sorted({result.kernel for result in results if result.kernel})) or "-"
        used = f"{max(ratios):.2f}" if ratios else "-"
        rows.append([backend, *(f"{counts[name]:,}" for name in counted), used, kernels])
        rows[-1] += [f"{blamed[backend]:,}"] * bool(blamed)
    lesser = sorted({finding.kind for result in run.results if result.is_lesser for finding in result.findings})
    meanings = [f"lesser: right numbers, but {' or '.join(map(LESSER.__getitem__, lesser))}"] if lesser else []
    meanings += ["known: wrong, by a described fault"] * any(column(each) == "known" for each in run.results)
    legend = [Item("; ".join(meanings))] if meanings else []
    columns = ["backend", *counted, "budget used", "kernels", *["fail the job"] * bool(blamed)]
    return Section("Backends", columns, rows, legend, at_a_glance=True)


def _declined(run: Run) -> Section:
    items = []
    declined = (result for result in run.results if result.reason and result.backend not in run.header.unavailable)
    for backend, results in _by_backend(declined).items():
        reasons = Counter(map(short_reason, results))
        lines = [f"{count:,}: {reason}" for reason, count in reasons.most_common(5)]
        items.append(Item(f"{backend}: {checks(len(results))}", lines))
    return Section("Not executed, by commonest reason", items=items)


def _known_issues(run: Run, policy: Policy) -> Section:
    items, failing = [], [result for result in run.results if result.findings]
    unguarded = _by_backend(result for result in run.results if result.guard is None)
    passed: dict[CheckKey, list[str]] = {}
    for result in run.results:
        if result.guard and result.status == "pass":
            passed.setdefault(result.key.unguarded(), []).append(result.guard)
    before = policy.baseline.entries if policy.baseline else {}
    for issue in policy.known_issues:
        candidates = (result for backend in issue.backends for result in unguarded.get(backend, ()))
        if seen := [result for result in failing if any(each.known == issue.id for each in result.findings)]:
            title = f"{issue.id}: {checks(len(seen))} on {', '.join(_by_backend(seen))}{_cures(seen, passed)}"
            smallest = min(seen, key=size)
            rerun = smallest.rerun or smallest.command(run.header.environment.device, run.header.suite)
            items.append(Item(title, [*issue.description, f"rerun: {rerun}"]))
        elif spared := [result for result in candidates if issue.could_show_in(result)]:
            # A predicate is wider than its fault, so only a check on which the fault has shown can speak of a fix.
            if mended := sum(result.key in before and before[result.key].known == issue.id for result in spared):
                title = f"looks fixed, since it spared the {checks(mended)} that it failed in the baseline"
            else:
                title = f"did not show in the {checks(len(spared))} that it covers, which may lack its trigger"
            items.append(Item(f"{issue.id}: {title}", minor=not mended))
    return Section("Known issues", items=items, at_a_glance=True)


def _cures(failing: Sequence[Result], passed: Mapping[CheckKey, list[str]]) -> str:
    """Names the guards that mend most of these checks. `passed` has the guards with which each unguarded one passes."""
    unguarded = [result.key for result in failing if result.guard is None]
    mended = Counter(guard for key in unguarded for guard in passed.get(key, ()))
    if not mended:
        return ""
    most = max(mended.values())
    best = " or ".join(sorted(guard for guard, count in mended.items() if count == most))
    return f"; {best} mends {most:,} of the {len(unguarded):,} unguarded"


def _failures(run: Run, policy: Policy) -> list[Section]:
    def label(result: Result) -> str:
        excuse = policy.excuse(result)
        return failure_label(result) + (f" ({excuse})" if excuse else "")

    excused = [
        result for result in run.results if result.status in FAILURES and not result.known and policy.excuse(result)
    ]
    blamed = list(filter(policy.blames, run.results))
    return [
        Section(
            "Failures that do not count", items=grouped_items(excused, run, label, failure_lines), at_a_glance=True
        ),
        Section("Failures", items=grouped_items(blamed, run, label, failure_lines), urgent=True),
    ]
