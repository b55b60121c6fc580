"""Packs every check into the compressed columns that the HTML page's script filters."""

import base64
import gzip
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from sdpa_cases.axes import AXES
from sdpa_cases.coverage.factors import row_of, tail
from sdpa_harness.report.causes import Cause, then_and_now
from sdpa_harness.report.examples import failure_label, failure_lines, where
from sdpa_harness.report.grouping import short_reason
from sdpa_harness.report.page_pictures import drawings
from sdpa_harness.report.summary import Review
from sdpa_harness.results.failures import error_of
from sdpa_harness.results.judge import Judged, Verdict
from sdpa_harness.results.records import FAILURES, Result, RunHeader, case_of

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
