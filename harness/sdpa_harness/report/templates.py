"""Renders Jinja templates, with filters that keep a user's text from becoming markup in Markdown."""

import functools
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sdpa_harness.report.sections import printable

_MAX_LINE = 2000
_PLAIN = r"-|[-+][0-9][0-9.,]*( MB|% to [-+][0-9,]+%)|[0-9][0-9.,]*( of [0-9,]+)?|[A-Za-z ,]+(: [0-9,]+ checks?)?"


@functools.cache  # An environment keeps the templates that it has compiled.
def _environment(folder: Path, html: bool) -> Environment:
    loader = FileSystemLoader(folder)
    return Environment(loader=loader, autoescape=html, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)


def render(name: str, filters: dict[str, Any], folder: Path = Path(__file__).parent, **values: Any) -> str:
    environment = _environment(folder, ".html" in name)
    environment.filters.update(filters)
    return environment.get_template(name).render(values)


def _line(text: str) -> str:
    return printable(text) if len(text) <= _MAX_LINE else f"{printable(text[:_MAX_LINE])}..."


def _code(text: str) -> str:
    """Returns the text as a code span, in which no markup, link or mention takes effect."""
    text = _line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _cell(text: str) -> str:
    """Returns a table cell: plain words and numbers as they are, and anything else as a code span."""
    return text if re.fullmatch(_PLAIN, text) else _code(text).replace("|", "\\|")


FILTERS = {"code": _code, "cell": _cell, "line": _line}
