"""Renders one HTML file that needs no network. The first screen is rendered here, and the checks by its script."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from sdpa_harness.report import coverage, page_data
from sdpa_harness.report.examples import distinct
from sdpa_harness.report.first_screen import shrink_command
from sdpa_harness.report.guards import guards_that_matter
from sdpa_harness.report.page_pictures import drawings
from sdpa_harness.report.summary import Review, overall
from sdpa_harness.report.templates import render
from sdpa_harness.results.changes import SIDE_CHANGES, Change
from sdpa_harness.results.judge import Verdict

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
        verdicts=page_data.VERDICTS,
        explained=page_data.explained,
        coverage=coverage,
        data=page_data.packed(runs, [cause for _, cause in found]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _view(filters: dict[str, str | None]) -> str:
    """Returns the link to the checks that have these values."""
    return "#checks?" + urlencode({name: value for name, value in filters.items() if value}, errors="replace")


PAGE_FILTERS = {"view": _view, "json": lambda drawing: msgspec.json.encode(drawing).decode(), "drawings": drawings}
