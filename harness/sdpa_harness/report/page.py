"""Renders the HTML report, one file that needs no network.

The summary is static HTML. The individual checks are embedded as compressed columns, which the page's scripts filter.
"""

import base64
import gzip
import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from sdpa_cases.axes import AXES
from sdpa_cases.generate.factors import row_of, tail
from sdpa_harness.report import causes, coverage
from sdpa_harness.report.briefing import Briefing
from sdpa_harness.report.guards import brief_guards_section
from sdpa_harness.report.summary import RunReport
from sdpa_harness.report.templates import render
from sdpa_harness.results.failures import error_size
from sdpa_harness.results.judge import Change, JudgedCheck, Judgement, Verdict, moved_references
from sdpa_harness.results.records import EXECUTED, FAILURES, Finding, Result, Run, RunHeader, case_of, round_for_storage

_SCRIPTS = ("page_text.js", "page_pictures.js", "page_view.js", "page_heat_map.js", "page_list.js", "page.js")
_NONE = "none"
_LESS_SEVERE = "the numbers are right"
# Each verdict has a CSS class, and words for one check and for several.
_VERDICTS = {
    Verdict.FAILED: {"style": "bad", "one": "fails the job", "many": "fail the job"},
    Verdict.FAIL_ON: {"style": "bad", "one": "fails --fail-on", "many": "fail --fail-on"},
    Verdict.NO_VERDICT: {"style": "unknown", "one": "has no verdict", "many": "have no verdict"},
    Verdict.EXPECTED_FAILURE: {"style": "expected", "one": "accounted for", "many": "accounted for"},
    Verdict.PASSED: {"style": "good", "one": "pass", "many": "pass"},
    Verdict.NOT_EXECUTED: {"style": "skipped", "one": "not executed", "many": "not executed"},
}


def page(reports: Sequence[RunReport], gaps: Sequence[str] = ()) -> str:
    briefing = Briefing(reports, gaps)
    headers = [report.run.header for report in reports]
    names = (f"{each.label} ({each.environment.title})" if each.label else each.environment.title for each in headers)
    runs = dict(zip(causes.number_repeats(names), reports, strict=True))
    found = [(name, each) for name in runs for each in runs[name].causes if each.example.verdict < Verdict.PASSED]
    found.sort(key=lambda pair: pair[1].importance())
    titles = causes.number_repeats(cause.title for _, cause in found)
    found = [(name, cause._replace(title=title)) for (name, cause), title in zip(found, titles, strict=True)]
    return render(
        "page.html.jinja",
        PAGE_FILTERS,
        outcome=briefing.outcome,
        headline=briefing.headline,
        warnings=[*gaps, *briefing.rule_changes],
        runs=runs,
        causes=found,
        shrink=next(filter(None, (report.shrink_command() for report in reports)), None),
        guards=brief_guards_section(reports[0].judgement) if len(reports) == 1 else None,
        side_changes=(Change.KERNEL, Change.LESS_ACCURATE, Change.MORE_ACCURATE, Change.OUTPUT),
        unlisted_changes=_unlisted_changes,
        whole_reasons=_whole_reasons,
        less_severe=_LESS_SEVERE,
        verdicts=_VERDICTS,
        explain=_explain,
        coverage=coverage,
        data=_pack_checks(runs, [cause for _, cause in found]),
        script=inline_script(*_SCRIPTS),
    )


def inline_script(*names: str) -> dict[str, str]:
    """Returns these files as one script, with the hash by which a page's security policy allows it and no other."""
    text = "\n".join(['"use strict";', *(Path(__file__).with_name(name).read_text("utf-8") for name in names)])
    return {"text": text, "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


def _unlisted_changes(judgement: Judgement) -> dict[Change, list[str]]:
    """No check has these changes, so the page cannot link them to its list. It names what changed instead."""
    missing = causes.group_by(judgement.missing, attrgetter("backend"))
    moved = moved_references(judgement.baseline.header, judgement.run.header) if judgement.baseline else {}
    return {
        Change.MISSING: [
            f"{backend}: {causes.format_checks(len(own))}, such as {own[0].case}"
            + (f" with {own[0].guard}" if own[0].guard else "")
            for backend, own in missing.items()
        ],
        Change.GUARD_VERDICT: [
            f"{now.guard} on {now.backend}: was {then.word}, is now {now.word}" for then, now in judgement.guard_changes
        ],
        Change.REFERENCE: [f"the {what} of {', '.join(cases)}" for what, cases in moved.items()],
    }


def _whole_reasons(run: Run) -> dict[str, list[str]]:
    """Says why each backend left checks out. Reasons that differ only in their numbers share a line."""
    skipped = (each for each in run.results if each.reason and each.status not in EXECUTED)
    groups = causes.group_by(skipped, lambda each: (each.backend, re.sub(r"\b\d+\b", "", each.reason or "")))
    lines = defaultdict(list)
    for (backend, _), own in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
        such_as = ", such as" if any(each.reason != own[0].reason for each in own) else ""
        lines[backend].append(f"{causes.format_checks(len(own))}{such_as}: {own[0].reason}")
    return lines


def _view_link(filters: dict[str, str | None]) -> str:
    """Returns the link to the checks that have these values."""
    return "#checks?" + urlencode({name: value for name, value in filters.items() if value}, errors="replace")


class _Explanation(NamedTuple):
    what: str = ""
    why: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    in_baseline: str = ""
    rerun: str | None = None


def _explain(check: JudgedCheck, header: RunHeader) -> _Explanation:
    result, in_baseline = check.result, causes.describe_change(check)
    if check.verdict is Verdict.PASSED:
        return _Explanation(in_baseline=in_baseline)
    label = causes.failure_label(result)
    issues = dict.fromkeys(finding.known for finding in result.findings if finding.known)
    why = [" ".join(header.issues[name].description) for name in issues if name in header.issues]
    if check.why_expected not in (None, label):
        why.append(f"It does not count: {check.why_expected}.")
    # A picture is more exact than words, and the command has a button of its own.
    omitted = {f"rerun: {result.rerun}", *(causes.describe_location(each) for each in result.findings if each.picture)}
    lines = causes.failure_lines(result) if result.findings or result.reason else []
    what = label if result.is_wrong else result.reason or result.status
    if result.is_less_severe:
        what += f", but {_LESS_SEVERE}"
    rerun = None if check.verdict is Verdict.NOT_EXECUTED else result.rerun or header.command(result)
    return _Explanation(what, tuple(why), tuple(line for line in lines if line not in omitted), in_baseline, rerun)


def _pictures(result: Result) -> tuple[str, ...]:
    """Returns a picture for each wrong tensor whose finding says where it is wrong."""
    if not result.findings:
        return ()
    located = [f for f in result.findings if f.shape and len(f.shape) == len(f.where) and all(f.where)]
    return tuple(_picture(findings[0]) for findings in causes.group_by(located, attrgetter("tensor")).values())


def _picture(finding: Finding) -> str:
    """Returns the JSON that page_pictures.js draws. A dim's `cell` is the indices per character of `marks`."""
    names, tensor = causes.dim_names(finding), finding.tensor or "out"
    # A tensor may have more dims than there are names. Only its last ones are drawn.
    dims = list(zip(names, (finding.shape or ())[-len(names) :], finding.where[-len(names) :], strict=True))
    picture: dict[str, object] = {"bands": []}
    if finding.picture and len(dims) >= 2:  # The last two dims are drawn as a plane, for one item and head.
        picture["bands"] = finding.picture.bands
        for side, (name, size, _), cell in zip(("rows", "columns"), dims[-2:], finding.picture.cell, strict=True):
            picture[side] = {"name": name, "size": size, "cell": cell}
        if finding.index and len(dims) > 2:
            tensor += str(list(finding.index[:-2]))
        dims = [(name, size, marks) for name, size, marks in dims[:-2] if size > 1]
    strips = [({"name": name, "size": size, "cell": size / len(marks)}, marks) for name, size, marks in dims]
    return json.dumps({"tensor": tensor, "strips": strips, **picture}, separators=(",", ":"))


def _largest_error(result: Result) -> float | None:
    return max(filter(None, map(error_size, result.findings)), default=result.ratio)


def _worst_first(check: JudgedCheck) -> tuple[int, bool, int, float]:
    severity = FAILURES.index(check.result.status) if check.result.status in FAILURES else -1
    return (check.verdict, check.result.is_less_severe, -severity, -(_largest_error(check.result) or 0))


def _pack_checks(runs: Mapping[str, RunReport], found: Sequence[causes.Cause]) -> str | None:
    """Returns gzipped JSON in base64, with the worst check first. `facets` and `axes` are the filter columns."""
    rows = [(check, name) for name, report in runs.items() for check in report.judgement.checks]
    if not rows:
        return None
    rows.sort(key=lambda row: _worst_first(row[0]))
    checks, results = [check for check, _ in rows], [check.result for check, _ in rows]
    explanations = [_explain(check, runs[name].run.header) for check, name in rows]
    cause_of = {id(check): cause.title for cause in found for check in cause.members}
    facets = {
        "run": _column(name for _, name in rows),
        "backend": _column(result.backend for result in results),
        "guard": _column(result.guard or _NONE for result in results),
        "kernel": _column(result.kernel or _NONE for result in results),
        "status": _column(result.status for result in results),
        "verdict": _column(_VERDICTS[check.verdict]["one"] for check in checks),
        "cause": _column(cause_of.get(id(check), _NONE) for check in checks),
        "known issue": _column(result.known or _NONE for result in results),
        "change": _column(check.change.title if check.change else _NONE for check in checks),
        "side change": _column(check.side_change.title if check.side_change else _NONE for check in checks),
    }
    details = {
        "case": _column(result.case for result in results),
        "executed": _column(result.status in EXECUTED for result in results),
        "ratio": _column(_round_error(_largest_error(result)) for result in results),
        **{name.replace("_", " "): _column(map(attrgetter(name), explanations)) for name in _Explanation._fields},
        "pictures": _column(map(_pictures, results)),
    }
    values = [_axis_values(case_id) for case_id in details["case"]["values"]]
    # The script finds a column by its name alone, so an axis may not hide another column.
    axes = {name: _column(map(itemgetter(name), values)) for name in values[0] if name not in facets | details}
    verdicts = {each["one"]: each for each in _VERDICTS.values()}
    text = json.dumps({"facets": facets, "details": details, "axes": axes, "verdicts": verdicts}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _column(values: Iterable[Hashable]) -> dict[str, list[Any]]:
    """Stores each distinct value once and a number for each row, which keeps the file small and filters quick."""
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    rows = [numbers[value] for value in values]
    return {"values": list(numbers), "rows": rows}


def _round_error(error: float | None) -> float | str | None:
    return "inf" if error == math.inf else round_for_storage(error, digits=3)


def _axis_values(case_id: str) -> dict[str, str]:
    case = case_of(case_id)
    axes = case.axes()
    values = {name: _NONE if axes[name] in ("", None) else str(axes[name]) for name in AXES} | row_of(case)
    values |= {name: str(axes[name]) for name in ("q_len", "kv_len", "heads", "kv_heads", "v_dim")}  # row_of bins them.
    for name in ("q_len", "kv_len"):
        top = 1 << (axes[name] - 1).bit_length()  # A range ends at a power of two, as in 65-128.
        values[f"{name} range"] = str(axes[name]) if axes[name] <= 2 else f"{top // 2 + 1}-{top}"
        values[f"{name} last tile"] = tail(axes[name])
    if case.problem.function:  # The other axes say nothing of a user's own model.
        return dict.fromkeys(values, _NONE) | {"model": case.problem.function}
    return values


PAGE_FILTERS = {"view": _view_link, "pictures": _pictures}
