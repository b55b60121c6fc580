import re
from pathlib import Path

import jinja2

from sdpa_harness.report.summary import Summary, printable
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.run_file import REPORT_FILE


def write_markdown(summary: Summary, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(code=_code, cell=_cell, printable=printable)
    text = environment.get_template("report.md.jinja").render(summary=summary)
    write_atomically(folder / REPORT_FILE, [text.encode()])


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention takes effect."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 else ""
    return f"{fence}{pad}{printable(text)}{pad}{fence}"


def _cell(text: str) -> str:
    return text if re.fullmatch(r"[a-z ,]+|[0-9.,-]+", text) else _code(text).replace("|", "\\|")
