"""Describes one failed check: in a few words, and line by line with the command that repeats it.

Sorts a run's judged checks into causes. The terminal, the Markdown and the page all list these.
"""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sdpa_cases.suites.regressions import names_of, reports
from sdpa_harness.report.grouping import group_results, short_reason
from sdpa_harness.report.sections import Item
from sdpa_harness.results.failures import ERROR_KINDS, failure_of, main_finding, symptom
from sdpa_harness.results.judge import Change, Judged, Judgement, Verdict
from sdpa_harness.results.records import CheckKey, Finding, Result, RunHeader

LOG_LINES = 6
_MAX_SPANS = 3


def checks(count: int) -> str:
    return f"{count:,} check{'' if count == 1 else 's'}"


def distinct(names: Iterable[str]) -> Iterator[str]:
    """Numbers the repeats of a name."""
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} [{seen[name]}]"


def failure_label(result: Result) -> str:
    if result.known or not result.findings:
        return f"known issue {result.known}" if result.known else result.status
    finding = main_finding(result)
    if finding.kind in ERROR_KINDS and finding.message:
        return f"{finding.kind} ({textwrap.shorten(finding.message, 200, placeholder='...')})"
    return symptom(finding)


def failure_lines(result: Result) -> list[str]:
    lines = [_message(finding) for finding in result.findings] or [f"{result.status}: {result.reason}"]
    lines += [where(finding) for finding in result.findings if finding.where][:1]
    lines += [f"the first wrong call: {finding.call}" for finding in result.findings if finding.module is not None][:1]
    lines += [f"made by {some_modules(result.modules)}"] if result.modules else []
    if result.model:
        difference = result.model.difference
        how = (
            "is not finite" if difference is None else f"differs from MATH's by {difference:.2g} of its largest element"
        )
        lines.append(f"the model's output {how}")
    lines += [f"| {line}" for line in (result.log or "").splitlines()[-LOG_LINES:] if line.strip()]
    return [*lines, *report_lines(result.case), *([f"rerun: {result.rerun}"] if result.rerun else [])]


def _message(finding: Finding) -> str:
    message = finding.message or f"{finding.kind} in {finding.tensor or 'the call'}"  # A baseline keeps no message.
    return f"in {finding.module}: {message}" if finding.module else message


def some_modules(modules: Sequence[str], most: int = 3) -> str:
    names = list(dict.fromkeys(modules))
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


_names_of = functools.cache(names_of)  # It searches all reports, and each format asks about every failure.


def report_lines(case_id: str) -> list[str]:
    """Returns a line for each reported fault whose trigger this case holds."""
    named = {name: reports()[name] for name in _names_of(case_id)}
    return [f"the case of {name}: {each.fault}. {each.link or ''}".rstrip() for name, each in named.items()]


def dim_names(finding: Finding) -> tuple[str, ...]:
    last = dict.fromkeys(("dk", "dv", "present_key", "present_value", "rotated_k"), ("keys", "features"))
    last |= dict.fromkeys(("dmask", "scores"), ("rows", "keys"))
    return ("items", "heads", *last.get(finding.tensor or "", ("rows", "features")))[-len(finding.where) :]


def where(finding: Finding) -> str:
    parts = []
    for dim, (name, size, strip) in enumerate(
        zip(dim_names(finding), finding.shape or (), finding.where, strict=False)
    ):
        edges = [-(-part * size // len(strip)) for part in range(len(strip) + 1)] if strip else []
        runs = [(edges[run.start()], edges[run.end()] - 1) for run in re.finditer("#+", strip)]
        if runs and finding.first:  # The strip gives only the part in which the first wrong element lies.
            runs[0] = (finding.first[dim], runs[0][1])
        spans = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
        if size > 1:
            parts.append(
                f"all {name}"
                if "." not in strip
                else f"scattered {name}"
                if len(runs) > _MAX_SPANS
                else f"{name.removesuffix('s') if spans.isdecimal() else name} {spans} (of 0-{size - 1})"
            )
    return f"where in {finding.tensor}: {'; '.join(parts) or 'its one element'}"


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
