"""Writes report.md, the comment on a pull request. What broke is in view, and the rest is folded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import quote

from sdpa_harness.report.briefing import Briefing
from sdpa_harness.report.escaping import cell, code, code_block, prose
from sdpa_harness.report.sections import Item, Section, shorten
from sdpa_harness.report.summary import RunReport

MAX_BYTES = 65_000  # GitHub accepts 65,536 characters, and the action adds a marker.
_CAUSES_IN_VIEW, _EXAMPLES_IN_VIEW, _ROWS_IN_VIEW = 4, 3, 6
# These limits on the folded part are tried in turn until it fits: (items of a section, lines of an item).
_FOLD_LIMITS = ((21, 40), (5, 20), (2, 8), (0, 0))
# A sentence may start with a name, such as cpu, whose case must stay.
_FIRST_WORD = re.compile(r"^(?:an?|the|it|in|of|on|no|with|each|nothing|where|later|suite|chosen|there|not|this)\b ")


def markdown(
    reports: Sequence[RunReport], gaps: Sequence[str] = (), link: str | None = None, commit: str | None = None
) -> str:
    """`gaps` say which runs are missing. `link` is the page of the CI job, and `commit` is what it tested."""
    briefing = Briefing(reports, gaps)
    head = "\n".join(_in_view(briefing, link, commit)) + "\n"
    for items, lines in _FOLD_LIMITS if reports else ():
        text = head + "\n".join(_folded(briefing, items, lines)) + "\n"
        if len(text.encode(errors="backslashreplace")) <= MAX_BYTES:
            return text
    return head.encode(errors="backslashreplace")[:MAX_BYTES].rpartition(b"\n")[0].decode() + "\n"


def _in_view(briefing: Briefing, link: str | None, commit: str | None) -> Iterator[str]:
    yield f"# SDPA harness: {briefing.headline}"
    for section in briefing.sections:
        if not section.urgent:
            yield f"{section.title}:"
        elif section is not briefing.sections[0]:
            yield f"## {section.title}"
        for item in shorten(section, _CAUSES_IN_VIEW, _EXAMPLES_IN_VIEW).items:
            yield from _item(replace(item, lines=[]) if item.is_minor else item)
        yield ""
    if briefing.is_matrix and briefing.sections and len(briefing.runs) <= _ROWS_IN_VIEW:
        yield from _table(briefing.matrix)
    closing = [f"{_sentence(line)}." for line in briefing.verdict()]
    if commit:
        closing.append(f"This is commit {code(commit[:7])}.")
    if link:
        closing.append(f"[The job]({quote(link, safe=':/?=&%#')}) has more.")
    yield " ".join(closing)


def _folded(briefing: Briefing, items: int, lines: int) -> Iterator[str]:
    yield "<details><summary>Details</summary>\n"
    if briefing.is_matrix:
        yield from _table(briefing.matrix)
    for section in briefing.sections:
        if not section.urgent and len(section.items) > _CAUSES_IN_VIEW + 1:
            yield from _section(shorten(section, 10 * items), depth=2)
    for name, report in briefing.runs.items() if items else ():
        if briefing.is_matrix:
            yield f"## {prose(name)}"
        yield from (f"- {_sentence(line)}" for line in list(report.context())[: 2 * items])
        if shrink := report.shrink_command():
            yield f"\nThis finds the smallest call that fails, and its trigger:\n{code_block(shrink)}"
        for section in report.sections:
            yield from _section(shorten(section, items, items, lines), depth=2 + briefing.is_matrix)
    yield "\n</details>"


def _section(section: Section, depth: int) -> Iterator[str]:
    yield f"\n{'#' * depth} {prose(section.title[:1].upper() + section.title[1:])}"
    if section.rows:
        yield from _table(section)
    for item in section.items:
        yield from _item(item)


def _table(section: Section) -> Iterator[str]:
    header, *rows = (f"| {' | '.join(map(cell, row))} |" for row in (section.columns, *section.rows))
    yield from (header, "|" + " --- |" * len(section.columns), *rows, "")


def _item(item: Item) -> Iterator[str]:
    remark = f" {_sentence(item.remark)}." if item.remark else ""
    if not item.lines:
        yield f"- {_sentence(item.title)}{'.' if remark else ''}{remark}"
        return
    yield f"\n**{prose(item.title)}.**{remark}"
    for line in item.lines:
        yield code_block(line.removeprefix("rerun: ")) if line.startswith("rerun: ") else f"- {_sentence(line)}"


def _sentence(text: str) -> str:
    return _FIRST_WORD.sub(lambda word: word[0].capitalize(), prose(text))
