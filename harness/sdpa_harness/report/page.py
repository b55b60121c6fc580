"""Renders one HTML file that needs no network. The sections are rendered here, and the checks are data for page.js."""

import base64
import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from sdpa_cases.coverage.factors import row_of
from sdpa_harness.report import coverage
from sdpa_harness.report.examples import dim_names, failure_lines
from sdpa_harness.report.summary import Review, overall
from sdpa_harness.report.tables import changes_by_check
from sdpa_harness.report.templates import render
from sdpa_harness.results.records import EXECUTED, Result, case_of

_FACTORS = (
    "dtype",
    "mask",
    "mask_shape",
    "values",
    "grads",
    "q_layout",
    "k_layout",
    "v_layout",
    "mask_layout",
    "grad_out_layout",
)


def page(reviews: Sequence[Review]) -> str:
    script = Path(__file__).with_name("page.js").read_text()
    coverages = [coverage.coverage_of_run(review.run) for review in reviews]
    return render(
        "page.html.jinja",
        {"strips": strips},
        outcome=overall(reviews),
        reviews=reviews,
        backends=sorted({result.backend for review in reviews for result in review.run.results}),
        tallies=[_tallies(review) for review in reviews],
        coverages=[[coverage.overview(each), *map(coverage.details, each)] for each in coverages],
        data=_data(reviews),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def state(review: Review, result: Result) -> str:
    if review.policy.blames(result):
        return "fails the job"
    return "pass" if result.status == "pass" else "accounted for" if result.status in EXECUTED else "not executed"


def _tallies(review: Review) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {}
    for result in review.run.results:
        found.setdefault(result.backend, Counter())[state(review, result)] += 1
    return found


def strips(result: Result) -> list[tuple[str, str]]:
    """Returns, for each dim of the first wrong tensor, a caption and which of its parts are wrong."""
    for finding in result.findings:
        if finding.where:
            dims = zip(dim_names(finding), finding.shape or (), finding.where, strict=False)
            return [(f"{finding.tensor}, {name} ({size})", strip) for name, size, strip in dims]
    return []


class _Column:
    """Stores each distinct value once and an index for each row, which keeps the file small and filters quick."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._rows: list[int] = []

    def add(self, value: Hashable) -> None:
        self._rows.append(self._numbers.setdefault(value, len(self._numbers)))

    def data(self) -> dict[str, list[Any]]:
        return {"values": list(self._numbers), "rows": self._rows}


def _data(reviews: Sequence[Review]) -> dict[str, Any]:
    columns: dict[str, _Column] = {}
    for review in reviews:
        environment, changes = review.run.header.environment, changes_by_check(review)
        for result in review.run.results:
            told = failure_lines(result) if result.findings else [result.reason] if result.reason else []
            row = {
                "run": environment.title,
                "case": result.case,
                "backend": result.backend,
                "guard": result.guard or "none",
                "status": result.status,
                "verdict": state(review, result),
                "known issue": result.known or "none",
                "change": ", ".join(changes.get(result.key, ())) or "none",
                "ratio": None if result.ratio is None else float(f"{result.ratio:.2g}"),
                "lines": tuple(told),
                "strips": tuple(strips(result)),
            }
            for name, value in row.items():
                columns.setdefault(name, _Column()).add(value)
    checks = {name: column.data() for name, column in columns.items()}
    factors = {name: _Column() for name in _FACTORS}
    for case_id in checks["case"]["values"] if checks else ():
        levels = row_of(case_of(case_id))
        for name, column in factors.items():
            column.add(levels[name])
    return {"checks": checks, "cases": {name: column.data() for name, column in factors.items()}}
