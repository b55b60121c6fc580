"""Prints summaries, sections and progress to the terminal."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from sdpa_harness.report.sections import Section, printable

if TYPE_CHECKING:  # The `list` command uses this module, and should not pay for the summary's imports.
    from sdpa_harness.report.summary import Summary

_STYLE_OF_EXIT_CODE = ("bold green", "bold red", "bold yellow")  # The run passed, failed, or is incomplete.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing. By default rich exits with 1, the code that is reserved for a wrong kernel."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain_console(file: IO[str] | None = None) -> Console:
    """Returns a console that prints text as it is, and never wraps a command or a name to fit the terminal."""
    return _Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True, width=1000)


def print_summary(summary: "Summary", console: Console) -> None:
    urgent = [section for section in summary.sections if section.urgent]
    for section in urgent:
        print_section(section, console, gap="" if section is urgent[0] else "\n")
    if urgent and summary.context:
        console.print()
    for line in summary.context:
        console.print(printable(line))
    for section in summary.sections:
        if not section.urgent:
            print_section(section, console)
    outcome = summary.outcome
    verdict = "\n".join(map(printable, outcome.verdict.splitlines()))  # A fault of the harness has a traceback.
    console.print(f"\n{outcome.word}: {verdict}", style=_STYLE_OF_EXIT_CODE[outcome.exit_code])
    for step in summary.next_steps:
        console.print(f" {printable(step)}")


def print_section(section: Section, console: Console, gap: str = "\n") -> None:
    console.print(f"{gap}{printable(section.title)}", style="bold underline")
    if section.rows:
        table = Table(*section.columns, box=None, padding=(0, 1))
        for row in section.rows:
            table.add_row(*map(printable, row))
        console.print(table)
    for item in section.items:
        title = f"{item.title}: {item.remark}" if item.remark else item.title
        console.print(f" {printable(title)}", style="bold" if item.lines else None)
        for line in item.lines:
            console.print(f"     {printable(line)}")


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[int, int], None]]:
    """Yields `show(done, failing)`: a bar on a terminal, and a line for each fifth of the run in a log."""
    console = _Console(stderr=True, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def show(done: int, failing: int) -> None:
            bar.update(task, completed=done, description=f"{failing:,} failing")
            ends_a_fifth = total and total >= 100 and 5 * done // total > 5 * (done - 1) // total
            if ends_a_fifth and not console.is_terminal:
                console.print(f"{done:,}/{total:,} checks, {failing:,} failing")

        yield show
