"""Describes where in its tensors a result is wrong, in the form that page_pictures.js draws.

Packs every check into the compressed columns that the HTML page's script filters.

Renders one HTML file that needs no network. The first screen is rendered here, and the checks by its script.
"""

import base64
import gzip
import hashlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from sdpa_cases.axes import AXES
from sdpa_cases.coverage.factors import row_of, tail
from sdpa_harness.report import coverage
from sdpa_harness.report.causes import Cause, dim_names, distinct, failure_label, failure_lines, then_and_now, where
from sdpa_harness.report.grouping import short_reason
from sdpa_harness.report.guards import guards_that_matter
from sdpa_harness.report.summary import Review, overall, shrink_command
from sdpa_harness.report.templates import render
from sdpa_harness.results.failures import error_of
from sdpa_harness.results.judge import SIDE_CHANGES, Change, Judged, Verdict
from sdpa_harness.results.records import FAILURES, Finding, Result, RunHeader, case_of


class Dim(Struct, frozen=True):
    name: str
    size: int
    cell: float  # One mark stands for this many indices.


class Drawing(Struct, frozen=True):
    tensor: str  # A picture of one item and head adds their indices.
    strips: tuple[tuple[Dim, str], ...]  # These are the dims outside the plane, each with its marks.
    rows: Dim | None = None
    columns: Dim | None = None
    bands: tuple[tuple[int, str], ...] = ()


def drawings(result: Result) -> tuple[Drawing, ...]:
    """Returns one for each wrong tensor whose finding says where it is wrong."""
    first: dict[str | None, Finding] = {}
    for finding in result.findings:
        if finding.shape and len(finding.shape) == len(finding.where) and all(finding.where):
            first.setdefault(finding.tensor, finding)
    return tuple(map(_drawing, first.values()))


def _drawing(finding: Finding) -> Drawing:
    # Dims are paired from the last, since a tensor may have more of them than there are names.
    dims = zip(*map(reversed, (dim_names(finding), finding.shape or (), finding.where)), strict=False)
    strips = [(Dim(name, size, size / len(marks)), marks) for name, size, marks in dims][::-1]
    tensor = finding.tensor or "out"
    if len(strips) < 2 or not finding.picture:
        return Drawing(tensor, tuple(strips))
    *outer, (rows, _), (columns, _) = strips
    tensor += str(list(finding.index[:-2])) if finding.index and outer else ""
    height, width = finding.picture.cell
    plane = Dim(rows.name, rows.size, height), Dim(columns.name, columns.size, width)
    return Drawing(tensor, tuple(strip for strip in outer if strip[0].size > 1), *plane, finding.picture.bands)


_LENGTHS = ("q_len", "kv_len")
_EXACT = (*_LENGTHS, "heads", "kv_heads", "v_dim")  # A suite's factors sort these into classes.
_NONE = "none"
# Each verdict has a style, and words for one check and for several.
VERDICTS = {
    Verdict.BLAMED: {"style": "bad", "one": "fails the job", "many": "fail the job"},
    Verdict.UNWANTED: {"style": "bad", "one": "fails --fail-on", "many": "fail --fail-on"},
    Verdict.UNJUDGED: {"style": "open", "one": "has no verdict", "many": "have no verdict"},
    Verdict.EXCUSED: {"style": "excused", "one": "accounted for", "many": "accounted for"},
    Verdict.PASS: {"style": "good", "one": "pass", "many": "pass"},
    Verdict.IDLE: {"style": "idle", "one": "not executed", "many": "not executed"},
}


class Explanation(NamedTuple):
    what: str = ""
    why: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    in_baseline: str = ""
    rerun: str | None = None


def explained(check: Judged, header: RunHeader) -> Explanation:
    result = check.result
    if check.verdict is Verdict.PASS:
        return Explanation(in_baseline=then_and_now(check))
    named = dict.fromkeys(finding.known for finding in result.findings if finding.known)
    why = [" ".join(header.issues[name].description) for name in named if name in header.issues]
    why += [f"It does not count: {check.excuse}."] if check.excuse not in (None, failure_label(result)) else []
    # A picture is more exact than words, and the command has a button of its own.
    shown_apart = {f"rerun: {result.rerun}", *(where(finding) for finding in result.findings if finding.picture)}
    lines = failure_lines(result) if result.findings or result.reason else []
    return Explanation(
        failure_label(result) if result.is_wrong else short_reason(result) or result.status,
        tuple(why),
        tuple(line for line in lines if line not in shown_apart),
        then_and_now(check),
        None if check.verdict is Verdict.IDLE else result.rerun or header.command(result),
    )


def _error(result: Result) -> float | None:
    return max(filter(None, map(error_of, result.findings)), default=result.ratio)


def _worst_first(check: Judged) -> tuple[int, bool, int, float]:
    gravity = FAILURES.index(check.result.status) if check.result.status in FAILURES else -1
    return (check.verdict, check.result.is_lesser, -gravity, -(_error(check.result) or 0))


def packed(runs: Mapping[str, Review], causes: Sequence[Cause]) -> str | None:
    """Returns gzipped JSON in base64, with the worst check first. Facets and axes can be filtered by."""
    rows = [(check, name) for name, review in runs.items() for check in review.judgement.checks]
    if not rows:
        return None
    rows.sort(key=lambda row: _worst_first(row[0]))
    ordered, results = [check for check, _ in rows], [check.result for check, _ in rows]
    told = [explained(check, runs[name].run.header) for check, name in rows]
    cause_of = {id(check): cause.title for cause in causes for check in cause.members}
    facets = {
        "run": _column(name for _, name in rows),
        "backend": _column(result.backend for result in results),
        "guard": _column(result.guard or _NONE for result in results),
        "kernel": _column(result.kernel or _NONE for result in results),
        "status": _column(result.status for result in results),
        "verdict": _column(VERDICTS[check.verdict]["one"] for check in ordered),
        "cause": _column(cause_of.get(id(check), _NONE) for check in ordered),
        "known issue": _column(result.known or _NONE for result in results),
        "change": _column(check.change.title if check.change else _NONE for check in ordered),
        "side change": _column(check.side_change.title if check.side_change else _NONE for check in ordered),
    }
    details = {
        "case": _column(result.case for result in results),
        "ratio": _column(_figure(_error(result)) for result in results),
        **{name.replace("_", " "): _column(map(itemgetter(at), told)) for at, name in enumerate(Explanation._fields)},
        "pictures": _column(map(drawings, results)),
    }
    levels = [_levels(case_id) for case_id in details["case"]["values"]]
    # The script finds a column by its name alone, so an axis may not hide another column.
    names = [name for name in levels[0] if name not in facets and name not in details]
    axes = {name: _column(map(itemgetter(name), levels)) for name in names}
    verdicts = {each["one"]: each for each in VERDICTS.values()}
    data = {"facets": facets, "details": details, "axes": axes, "verdicts": verdicts}
    text = json.dumps(data, separators=(",", ":"), default=msgspec.to_builtins)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _column(values: Iterable[Hashable]) -> dict[str, list[Any]]:
    """Stores each distinct value once and a number for each row, which keeps the file small and filters quick."""
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    rows = list(map(numbers.__getitem__, values))
    return {"values": list(numbers), "rows": rows}


def _figure(error: float | None) -> float | str | None:
    return None if error is None else "inf" if error == math.inf else float(f"{error:.3g}")


def _levels(case_id: str) -> dict[str, str]:
    case = case_of(case_id)
    axes = case.axes()
    levels = {name: _NONE if axes[name] in ("", None) else str(axes[name]) for name in AXES} | row_of(case)
    levels |= {name: str(axes[name]) for name in _EXACT}
    for name in _LENGTHS:
        levels |= {f"{name} range": _range(axes[name]), f"{name} last tile": tail(axes[name])}
    return levels


def _range(length: int) -> str:
    """Returns the span up to the next power of two, such as 65-128."""
    top = 1 << (length - 1).bit_length()
    return str(length) if length <= 2 else f"{top // 2 + 1}-{top}"


_SCRIPTS = ("page_text.js", "page_pictures.js", "page_view.js", "page_heat_map.js", "page_list.js", "page.js")


def page(reviews: Sequence[Review]) -> str:
    headers = [review.run.header for review in reviews]
    names = (f"{each.label} ({each.environment.title})" if each.label else each.environment.title for each in headers)
    runs = dict(zip(distinct(names), reviews, strict=True))
    found = [(name, each) for name in runs for each in runs[name].causes if each.example.verdict <= Verdict.EXCUSED]
    found.sort(key=lambda pair: (pair[1].example.verdict, pair[1].example.result.is_lesser, -len(pair[1].members)))
    titles = distinct(cause.title for _, cause in found)
    found = [(name, cause._replace(title=title)) for (name, cause), title in zip(found, titles, strict=True)]
    script = "\n".join(['"use strict";', *(Path(__file__).with_name(name).read_text("utf-8") for name in _SCRIPTS)])
    return render(
        "page.html.jinja",
        PAGE_FILTERS,
        outcome=overall(reviews),
        runs=runs,
        broken=[(name, cause) for name, cause in found if cause.example.fails_the_job],
        excused=[(name, cause) for name, cause in found if not cause.example.fails_the_job],
        shrink=next(filter(None, map(shrink_command, reviews)), None),
        guards=guards_that_matter(reviews[0].judgement) if len(reviews) == 1 else None,
        side_changes=SIDE_CHANGES,
        unlisted_changes=(Change.MISSING, Change.GUARD_VERDICT, Change.REFERENCE),  # They belong to no check.
        verdicts=VERDICTS,
        explained=explained,
        coverage=coverage,
        data=packed(runs, [cause for _, cause in found]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _view(filters: dict[str, str | None]) -> str:
    """Returns the link to the checks that have these values."""
    return "#checks?" + urlencode({name: value for name, value in filters.items() if value}, errors="replace")


PAGE_FILTERS = {"view": _view, "json": lambda drawing: msgspec.json.encode(drawing).decode(), "drawings": drawings}
