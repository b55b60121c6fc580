"""Describes failures in words: one check line by line, and a run's failed or changed checks grouped by cause."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from sdpa_cases.suites.regressions import names_of, reports
from sdpa_harness.origins import origin_of
from sdpa_harness.report.grouping import Group, group_results, short_reason
from sdpa_harness.report.sections import Item, Quoting
from sdpa_harness.report.wording import COMPARISONS, describe_fault
from sdpa_harness.results.failures import ERROR_KINDS, failure_of, faults, main_finding
from sdpa_harness.results.judge import Change, JudgedCheck, Judgement, Verdict
from sdpa_harness.results.records import CheckKey, Finding, Result, RunHeader, case_of

MAX_ITEMS = 20  # A section lists at most this many causes.
_LOG_LINES = 6
_MAX_SPANS = 3
_NOT_EXECUTED = {"unsupported": "it declines the call", "out_of_memory": "it runs out of memory"}
# The log may begin in the middle of a traceback.
_TRACEBACK = re.compile(r'^(Traceback \(most|Stack \(most|Fatal Python error|  File ").*', re.MULTILINE | re.DOTALL)
_T = TypeVar("_T")
_K = TypeVar("_K")


def group_by(values: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups


def format_checks(count: int) -> str:
    return f"{count:,} check{'' if count == 1 else 's'}"


def format_modules(modules: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    names = list(dict.fromkeys(modules))
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def number_repeats(names: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} [{seen[name]}]"


def failure_label(result: Result) -> str:
    if result.known:
        return f"known issue {result.known}"
    if not result.findings:
        return result.status
    finding = main_finding(result)
    if finding.kind in ERROR_KINDS and finding.message:
        return textwrap.shorten(finding.message, 200, placeholder="...")
    return describe_fault(finding)


def _message(finding: Finding) -> str:
    message = finding.message or describe_fault(finding)  # A baseline keeps no message.
    message = f"in {finding.module}: {message}" if finding.module else message
    if finding.error and message.endswith(finding.error):
        return Quoting.of(message.removesuffix(finding.error), finding.error)
    return message


def evidence(check: JudgedCheck) -> Iterator[str]:
    """Says in a few lines how wrong a check is, the most telling first."""
    result = check.result
    if not result.findings:
        yield Quoting.of("the reason is: ", result.reason) if result.reason else describe_change(check)
        return
    finding = main_finding(result)
    yield _message(finding)
    if finding.known and check.fails_the_job:
        yield f"it looks like the known issue {finding.known}, which does not excuse it here"
    yield from (each.message for each in result.findings if each not in faults(result))
    yield from (Quoting.of("in ", frame) for frame in reversed(finding.frames[-2:]))
    if check.change is Change.WORSE:
        yield describe_change(check)
    if result.modules:
        yield f"the call is made by {format_modules(result.modules)}"
    if any("." in marks for marks in finding.where) and (finding.count or 0) > 1:
        yield describe_location(finding)


def failure_lines(result: Result) -> list[str]:
    lines: list[str] = [] if result.findings else [Quoting.of(f"{result.status}: ", result.reason or "")]
    # A fault of a model's kernel shows in most layers, and in each step of a loop.
    first_call = next(((each.module, each.call) for each in result.findings if each.module), None)
    shown = [each for each in result.findings if not each.module or (each.module, each.call) == first_call]
    if later := [each for each in result.findings if each not in shown]:
        shown += filter(lambda each: each not in shown, [main_finding(result)])
    for finding in {(each.module, each.kind, each.tensor, each.message): each for each in shown}.values():
        lines += [_message(finding), *(Quoting.of("in ", frame) for frame in reversed(finding.frames))]
    lines += [describe_location(finding) for finding in result.findings if finding.where][:1]
    lines += [f"the first wrong call: {finding.call}" for finding in result.findings if finding.module is not None][:1]
    if later:
        lines.append(f"later calls are wrong too, in {format_modules([each.module or '' for each in later])}")
    if result.modules:
        lines.append(f"made by {format_modules(result.modules)}")
    if result.model and result.model.difference is None and not result.model.why_no_distance:
        lines.append("the model's output is not finite")
    elif result.model and result.model.difference:
        lines.append(f"the model's output differs from MATH's by {result.model.difference:.2g} of its largest element")
    if not result.model or any(finding.kind in ERROR_KINDS for finding in result.findings):  # Loading a model is noisy.
        lines += [Quoting.of("it printed: ", line) for line in _printed(result)[-_LOG_LINES:]]
    if result.fixed_by:
        lines.append(f"it passes with the workaround {' or '.join(result.fixed_by)}")
    if result.declaration:
        lines.append(Quoting.of("if it is meant so, add to its declaration: ", result.declaration))
    if not origin_of(result.backend).is_users_code:  # The reports are on other kernels.
        lines += bug_report_lines(result.case)
    return [*lines, f"rerun: {result.rerun}"] if result.rerun else lines


def _printed(result: Result) -> list[str]:
    """Returns the lines of the log. A traceback is left out if the findings have its frames."""
    log = result.log or ""
    if any(finding.frames for finding in result.findings):
        log = _TRACEBACK.sub("", log)
    return [line for line in log.splitlines() if line.strip()]


@functools.cache  # The search covers all bug reports, and every output format repeats it for every failure.
def bug_report_lines(case_id: str) -> list[str]:
    """Returns a line for each upstream bug report whose trigger this case has."""
    matching = {name: reports()[name] for name in names_of(case_id)}
    return [f"the case of {name}: {each.fault}. {each.link or ''}".rstrip() for name, each in matching.items()]


def dim_names(finding: Finding) -> tuple[str, ...]:
    last = dict.fromkeys(("dk", "dv", "present_key", "present_value", "rotated_k"), ("keys", "features"))
    last |= dict.fromkeys(("dmask", "scores"), ("rows", "keys"))
    return ("items", "heads", *last.get(finding.tensor or "", ("rows", "features")))[-len(finding.where) :]


def describe_location(finding: Finding) -> str:
    """Says which indices of each dim hold wrong elements."""
    parts = []
    dims = zip(dim_names(finding), finding.shape or (), finding.where, strict=False)
    for dim, (name, size, marks) in enumerate(dims):
        if size <= 1:
            continue
        starts = [-(-mark * size // (len(marks) or 1)) for mark in range(len(marks) + 1)]  # This rounds up.
        spans = [(starts[match.start()], starts[match.end()] - 1) for match in re.finditer("#+", marks)]
        if spans and finding.first:  # A character of `marks` covers several indices, but `first` is exact.
            spans[0] = (finding.first[dim], spans[0][1])
        text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
        if "." not in marks:
            parts.append(f"all {name}")
        elif len(spans) > _MAX_SPANS:
            parts.append(f"scattered {name}")
        else:
            parts.append(f"{name.removesuffix('s') if text.isdecimal() else name} {text} (of 0-{size - 1})")
    return f"where in {finding.tensor}: {'; '.join(parts) or 'its one element'}"


def describe_change(check: JudgedCheck) -> str:
    """Says what the baseline holds for a check, if that differs from its result."""

    def state(result: Result) -> str:
        text = result.status if result.kernel in (None, result.backend) else f"{result.status} on {result.kernel}"
        if result.ratio:
            text += f" at {result.ratio:.3g} times the allowed error"
        counts = [finding.count for finding in result.findings if finding.count]
        return f"{text}, {counts[0]:,} wrong elements" if counts else text

    if check.before is None or check.changes in ([], [Change.STILL_FAILING]):
        return ""
    return f"in the baseline: {state(check.before)}; now: {state(check.result)}"


class Cause(NamedTuple):
    """A group of checks that have the same verdict, and that failed or changed in the same way."""

    title: str
    change: Change | None
    example: JudgedCheck
    members: Sequence[JudgedCheck]
    group: Group
    what: str  # This is the fault in words, without the error's message.

    @property
    def identity(self) -> Hashable:
        """Causes of different runs or backends are one if this is equal."""
        failure = failure_of(self.example.result) or short_reason(self.example.result)
        return (self.what, self.group.guard, self.group.when, self.change, self.example.verdict, failure)

    def importance(self) -> tuple[int, bool, int]:
        return (self.example.verdict, self.example.result.is_less_severe, -len(self.members))


def find_causes(judgement: Judgement) -> list[Cause]:
    """Groups the failed or changed checks into causes, the most important first. Each check is in one cause."""
    similar: dict[tuple[Verdict, bool, Change | None], dict[CheckKey, JudgedCheck]] = {}
    for check in judgement.checks:
        change = check.change or check.side_change
        if check.verdict is Verdict.FAIL_ON:
            change = next(each for each in check.changes if each.value in judgement.run.header.fail_on)
        if check.verdict <= Verdict.EXPECTED_FAILURE or check.is_newly_accepted or change not in (None, Change.ADDED):
            similar.setdefault((check.verdict, check.is_newly_accepted, change), {})[check.result.key] = check
    results = judgement.run.results
    causes = [cause for (*_, change), checks in similar.items() for cause in _split_by_cause(checks, change, results)]
    return sorted(causes, key=Cause.importance)


def _split_by_cause(checks: dict[CheckKey, JudgedCheck], change: Change | None, run: list[Result]) -> Iterator[Cause]:
    def identity(result: Result) -> Hashable:
        check = checks[result.key]
        return (failure_of(result) or (_cause_label(check, change), short_reason(result)), check.why_expected)

    for group in group_results([check.result for check in checks.values()], run, identity):
        example, members = checks[group.example.key], [checks[result.key] for result in group.members]
        what = _cause_label(example, change)
        yield Cause(with_message(group.title(what), example.result), change, example, members, group, what)


def with_message(title: str, result: Result) -> str:
    """Adds the error or the reason, which may be all that tells two causes apart."""
    message = short_reason(result)
    if result.findings:
        finding = main_finding(result)
        message = (finding.error or finding.message)[:200] if finding.kind in ERROR_KINDS else ""
    return title if message in title else Quoting.of(f"{title}: ", message)


def _cause_label(check: JudgedCheck, change: Change | None) -> str:
    result, before = check.result, check.before or check.result
    if change is Change.KERNEL:
        then, now = before.on_math, result.on_math
        if then is not None and now is not None and then != now:
            if fallen := [layer for layer in now if layer not in then]:
                return f"{format_modules(fallen)} fell back to MATH"
            return f"{format_modules([layer for layer in then if layer not in now])} left MATH"
        return f"{before.kernel} became {result.kernel}"
    if change is Change.DETERMINISM:
        comparison = COMPARISONS[case_of(result.case).problem.same_bits]
        return f"the bits now {'stay the same' if result.same_bits else 'differ'} ({comparison})"
    if change is Change.PADDING_ROWS:
        return f"{before.padding_rows} became {result.padding_rows}"
    if change is Change.FIXED:
        return f"was known issue {before.known}" if before.known else f"was {before.status}"
    needs_attention = check.fails_the_job or check.is_newly_accepted
    if result.findings:
        return failure_label(result) if result.known and not needs_attention else describe_fault(main_finding(result))
    if check.is_newly_accepted and result.status == "pass":
        return "it differs from the base branch in a way that --fail-on names"
    if needs_attention and result.status in _NOT_EXECUTED and check.verdict is not Verdict.FAIL_ON:
        return _NOT_EXECUTED[result.status]
    return short_reason(result) or (change.title if change else result.status)


def count_in_words(checks: Sequence[JudgedCheck]) -> str:
    lesser = " (a lesser fault, as valid and finite inputs give right numbers)"
    return format_checks(len(checks)) + (lesser if checks[0].result.is_less_severe else "")


def cause_items(causes: Sequence[Cause], header: RunHeader, most: int = MAX_ITEMS) -> list[Item]:
    items = []
    for title, _, check, members, *_ in causes[:most]:
        result, lines = check.result, [describe_change(check)]
        remark = count_in_words(members)
        if check.why_expected and check.why_expected not in title:
            remark += f" ({check.why_expected})"
        if result.findings or result.reason:
            lines += failure_lines(result)
        if not result.rerun:
            lines.append(f"rerun: {header.command(result)}")
        items.append(Item(title, [line for line in lines if line], remark))
    if rest := causes[most:]:
        items.append(Item(f"and {len(rest):,} more groups, of {format_checks(sum(len(c.members) for c in rest))}"))
    return items
