"""Implements `history`, which works on stored runs and does not import torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sdpa_harness.report.sections import printable
from sdpa_harness.report.terminal import plain_console, print_section
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.out_folder import clear

MARKDOWN_FILE, PAGE_FILE = "history.md", "history.html"
_MAX_LINES = 36  # The topics get this many, between the line for each platform and the last.


def history(
    runs: Annotated[list[Path], Argument(help="Runs or folders of them, in any order.", metavar="RUN...")],
    out: Annotated[Path | None, Option(metavar="DIR", help=f"A folder for {MARKDOWN_FILE} and {PAGE_FILE}.")] = None,
    everything: Annotated[bool, Option("--all", help="Print every line, and what each backend takes.")] = False,
    by_version: Annotated[
        bool, Option("--by-version/--by-time", help="Order the runs by torch's version, to compare releases.")
    ] = False,
) -> None:
    # These take a second to import, which --help should not.
    from sdpa_harness.history.documents import History
    from sdpa_harness.history.table import find_runs
    from sdpa_harness.history.timelines import timelines

    files = [out / MARKDOWN_FILE, out / PAGE_FILE] if out else []
    clear(files)
    found = History(timelines(find_runs(runs), by_version=by_version))
    console = plain_console()
    console.print(found.headline, style="bold")
    for timeline in found.timelines:
        console.print(printable(timeline.extent))
    for most in range(_MAX_LINES, 0, -1):
        sections = found.sections(most)
        if sum(section.height for section in sections) <= _MAX_LINES:
            break
    for section in [*found.sections(), *found.matrices] if everything else sections:
        print_section(section, console)
    for file in files:
        write_atomically(file, [found.document(file.name).encode(errors="backslashreplace")])
    if out:
        console.print(f"\nThe course of each cause, and what each backend takes: {printable(str(out / PAGE_FILE))}")
    elif not everything:
        console.print("\n--all prints the rest, and what each backend takes. --out DIR writes a page with every run.")
