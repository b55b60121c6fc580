"""Cuts a review down to one screen: what was tested and what was not, the causes, the verdict, and what to do next."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sdpa_harness.report.guards import guards_that_matter
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Review, Summary
from sdpa_harness.results.run_file import REPORT_FILES

MAX_LINES = 35  # In a log, five lines of progress come before them.
_ALL = 10**6
_ROWS_PER_ITEM = 4  # A table is cut later than a list, since its rows are the backends that ran.
# Ever shorter forms limit: the causes, those of them with an example, its lines, and the lines of other sections.
_FORMS = (
    *((_ALL, _ALL, _ALL, _ALL), (_ALL, _ALL, 4, 8), (_ALL, 3, 3, 6), (_ALL, 2, 3, 5), (_ALL, 1, 3, 3)),
    *((6, 1, 3, 3), (4, 1, 3, 2), (2, 1, 3, 1), (1, 1, 2, 1), (1, 0, 0, 1), (1, 0, 0, 0), (0, 0, 0, 0)),
)


def at_a_glance(review: Review) -> list[Section]:
    """Returns the sections that a reader needs before the verdict, with the causes of that verdict last."""
    sections = [each for each in review.summary.sections if each.at_a_glance and not each.urgent]
    brief = [*(cut(each, _ALL, 0, 0) for each in sections), guards_that_matter(review.judgement)]
    urgent = [each for each in review.summary.sections if each.urgent]
    return [each for each in brief if each.rows or each.items] + urgent


def first_screen(review: Review, run_path: Path | None, page: Path | None) -> Summary:
    """`run_path` is where the run is stored, and `page` the folder of its HTML report, if there are such."""
    whole, sections = review.summary, at_a_glance(review)
    shrink = shrink_command(review, run_path)
    where = f"open {page / REPORT_FILES['html']}" if page else "--out DIR writes an HTML page"
    steps = [*([f"to find the trigger: {shrink}"] if shrink else []), f"for more: {where}, and --details prints it all"]
    for causes, examples, lines, others in _FORMS:
        kept = [
            cut(each, causes, examples, lines) if each.urgent else cut(each, others, 0, 0)
            for each in sections
            if each.urgent or others
        ]
        context = [item.title for item in _first([Item(line) for line in whole.context], max(others, 2))]
        if len(context) + sum(each.height for each in kept) + 2 + len(steps) <= MAX_LINES:
            break
    return Summary(whole.outcome, context, kept, steps)


def shrink_command(review: Review, run_path: Path | None = None) -> str | None:
    """Returns the command for the whole stored run, or else for the first cause. It is None if nothing new fails."""
    blamed = (cause.example.result for cause in review.causes if cause.example.fails_the_job)
    if not (first := next((result for result in blamed if result.findings), None)):
        return None
    if run_path:
        return shlex.join(["sdpa-harness", "shrink", str(run_path)])
    options = [pair for pair in review.run.header.options(first) if pair != ("guard", "none")]
    words = (word for name, value in options for word in (f"--{name}", value))
    return shlex.join(["sdpa-harness", "shrink", first.reproducer or first.case, *words])


def cut(section: Section, most: int, examples: int, lines: int) -> Section:
    """Keeps each example's last line, which is the command that repeats it."""
    items = [
        replace(item, lines=[*item.lines[:-1][: lines - 1], *item.lines[-1:]] if at < examples else [])
        for at, item in enumerate(section.items)
    ]
    most_rows = max(2, _ROWS_PER_ITEM * most)
    most_rows += len(section.rows) == most_rows + 1  # The last row takes no more room than saying that it is left out.
    hidden = [Item(f"and {len(section.rows) - most_rows:,} more rows")] if section.rows[most_rows:] else []
    return replace(section, rows=section.rows[:most_rows], items=[*hidden, *_first(items, most)])


def _first(items: Sequence[Item], most: int) -> list[Item]:
    return list(items) if len(items) <= most + 1 else [*items[:most], Item(f"and {len(items) - most:,} more")]
