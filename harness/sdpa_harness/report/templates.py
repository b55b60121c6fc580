"""Renders Jinja templates, with filters that keep a user's text from becoming markup in Markdown."""

import functools
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sdpa_harness.report.escaping import cell, code, line, prose


@functools.cache  # An environment keeps the templates that it has compiled.
def _environment(folder: Path, html: bool) -> Environment:
    loader = FileSystemLoader(folder)
    return Environment(loader=loader, autoescape=html, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)


def render(name: str, filters: dict[str, Any], folder: Path = Path(__file__).parent, **values: Any) -> str:
    environment = _environment(folder, ".html" in name)
    environment.filters.update(filters)
    return environment.get_template(name).render(values)


FILTERS = {"code": code, "cell": cell, "line": line, "prose": prose}
