"""Renders a Jinja template, by default one of this folder."""

from pathlib import Path
from typing import Any

import jinja2


def render(name: str, filters: dict[str, Any], folder: Path = Path(__file__).parent, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=".html" in name,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(filters)
    return environment.get_template(name).render(values)
