"""Writes reports into a folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sdpa_harness.report.markdown import markdown
from sdpa_harness.report.page import page
from sdpa_harness.report.summary import Review
from sdpa_harness.report.tables import csv_table, junit
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.run_file import REPORT_FILES

_RENDERERS = {"markdown": markdown, "html": page, "junit": junit, "csv": csv_table}


def write_reports(reviews: Sequence[Review], folder: Path, formats: Iterable[str] = ("markdown", "html")) -> None:
    for name in formats:
        write_atomically(folder / REPORT_FILES[name], [_RENDERERS[name](reviews).encode(errors="backslashreplace")])
