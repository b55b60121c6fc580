"""Renders a Markdown report for a pull request's comment or a job's summary."""

import re
from collections.abc import Sequence

from sdpa_harness.report.first_screen import at_a_glance, cut, shrink_command
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import Review, overall
from sdpa_harness.report.templates import render

MAX_BYTES = 65_000  # GitHub takes 65,536 characters, and a workflow adds a line.
MAX_LINE = 2000
# Ever shorter forms limit the items of an urgent section, the items of a folded one, and the lines or rows of each.
_FORMS = ((21, 21, 40), (21, 5, 20), (8, 2, 16), (3, 0, 8), (1, 0, 4))
_CUT = "\n\nThe rest does not fit here. report.html has it.\n"


def markdown(reviews: Sequence[Review]) -> str:
    worst_first = sorted(reviews, key=lambda review: -review.outcome.exit_code)
    for urgent, folded, lines in _FORMS:
        parts = []
        for review in worst_first:
            glance = at_a_glance(review)
            rest = [each for each in review.summary.sections if folded and not each.urgent and each not in glance]
            shown = [cut(each, folded, 0, 0) for each in glance if folded and not each.urgent]
            shown += [cut(each, urgent, urgent, lines) for each in glance if each.urgent]
            parts.append((review, shown, [cut(each, folded, folded, lines) for each in rest], shrink_command(review)))
        text = render("report.md.jinja", FILTERS, outcome=overall(reviews), parts=parts)
        if len(text.encode()) <= MAX_BYTES:
            return text
    return text.encode()[: MAX_BYTES - len(_CUT)].rpartition(b"\n")[0].decode() + _CUT


def _line(text: str) -> str:
    return printable(text) if len(text) <= MAX_LINE else f"{printable(text[:MAX_LINE])}..."


def _code(text: str) -> str:
    """Returns the text as a code span, in which no markup, link or mention takes effect."""
    text = _line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _cell(text: str) -> str:
    """Returns a table cell: plain words and numbers as they are, and anything else as a code span."""
    plain = re.fullmatch(
        r"-|[-+][0-9][0-9.,]*( MB|% to [-+][0-9,]+%)|[0-9][0-9.,]*( of [0-9,]+)?|[A-Za-z ,]+(: [0-9,]+ checks?)?", text
    )
    return text if plain else _code(text).replace("|", "\\|")


FILTERS = {"code": _code, "cell": _cell, "line": _line}
