"""Describes one failed check: in a few words, and line by line with the command that repeats it."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from sdpa_cases.suites.regressions import names_of, reports
from sdpa_harness.results.failures import ERROR_KINDS, main_finding, symptom
from sdpa_harness.results.records import Finding, Result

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
