"""Sorts a run's judged checks into causes. The terminal, the Markdown and the page all list these."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sdpa_harness.report.examples import checks, failure_label, failure_lines
from sdpa_harness.report.grouping import group_results, short_reason
from sdpa_harness.report.sections import Item
from sdpa_harness.results.changes import Change
from sdpa_harness.results.failures import failure_of
from sdpa_harness.results.judge import Judged, Judgement, Verdict
from sdpa_harness.results.records import CheckKey, Result, RunHeader

MAX_ITEMS = 20  # A section lists at most this many causes.


class Cause(NamedTuple):
    title: str
    change: Change | None
    example: Judged
    members: Sequence[Judged]


def causes(judgement: Judgement) -> list[Cause]:
    """Returns groups that hold each wrong or changed check once, with the most pressing first."""
    kinds: dict[tuple[Verdict, Change | None], dict[CheckKey, Judged]] = {}
    for check in judgement.checks:
        changes = [each for each in (check.change, check.side_change) if each]
        named = [each for each in changes if each.value in judgement.run.header.fail_on]
        change = next(iter(named if check.verdict is Verdict.UNWANTED else changes), None)
        if check.verdict <= Verdict.EXCUSED or change not in (None, Change.ADDED):
            kinds.setdefault((check.verdict, change), {})[check.result.key] = check
    found = [cause for (_, change), own in kinds.items() for cause in _groups(own, change, judgement.run.results)]
    return sorted(found, key=lambda cause: (cause.example.verdict, cause.example.result.is_lesser, -len(cause.members)))


def _groups(own: dict[CheckKey, Judged], change: Change | None, everything: Sequence[Result]) -> list[Cause]:
    def identity(result: Result) -> Hashable:
        return (failure_of(result) or _label(own[result.key], change), own[result.key].excuse)

    found = []
    for group in group_results([each.result for each in own.values()], everything, identity):
        example, members = own[group.example.key], [own[each.key] for each in group.members]
        found.append(Cause(f"{group.title}: {_label(example, change)}", change, example, members))
    return found


def _label(check: Judged, change: Change | None) -> str:
    result, before = check.result, check.before or check.result
    if change is Change.KERNEL:
        return f"{before.kernel} became {result.kernel}"
    if change is Change.PADDING_ROWS:
        return f"{before.padding_rows} became {result.padding_rows}"
    if change is Change.FIXED:
        return f"was known issue {before.known}" if before.known else f"was {before.status}"
    if result.findings:
        return failure_label(result)
    return short_reason(result) or (change.title if change else result.status)


def then_and_now(check: Judged) -> str:
    """Says what the baseline holds, where that differs."""

    def state(result: Result) -> str:
        status = f"{result.status} on {result.kernel}" if result.kernel not in (None, result.backend) else result.status
        counts = [f", {each.count:,} wrong elements" for each in result.findings if each.count][:1]
        return "".join([status, f" at {result.ratio:.3g} of its budget" if result.ratio else "", *counts])

    if check.before is None or (check.change in (None, Change.STILL_FAILING) and not check.side_change):
        return ""
    return f"baseline: {state(check.before)}; now: {state(check.result)}"


def items(found: Sequence[Cause], header: RunHeader, most: int = MAX_ITEMS) -> list[Item]:
    listed = []
    for title, _, check, members in found[:most]:
        result = check.result
        title += f" ({check.excuse})" if check.excuse and check.excuse != failure_label(result) else ""
        title += f": {checks(len(members))}" + (", whose numbers are right" if result.is_lesser else "")
        lines = [then_and_now(check), *(failure_lines(result) if result.findings or result.reason else ())]
        lines += [] if result.rerun else [f"rerun: {header.command(result)}"]
        listed.append(Item(title, list(filter(None, lines))))
    if hidden := found[most:]:
        listed.append(Item(f"and {len(hidden):,} more groups, of {checks(sum(len(each.members) for each in hidden))}"))
    return listed
