from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from sdpa_harness.report.summary import Section, Summary, printable

_STYLE_OF_EXIT_CODE = ("bold green", "bold red", "bold yellow")


def plain_console(file: IO[str] | None = None) -> Console:
    """Prints text as it is, and never breaks a command across lines."""
    console = Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def print_summary(summary: Summary, console: Console) -> None:
    for line in summary.context:
        console.print(printable(line))
    for section in summary.sections:
        print_section(section, console)
    outcome = summary.outcome
    console.print(f"\n{outcome.word}: {printable(outcome.verdict)}", style=_STYLE_OF_EXIT_CODE[outcome.exit_code])


def print_section(section: Section, console: Console) -> None:
    console.print(f"\n{printable(section.title)}", style="bold underline")
    if section.rows:
        table = Table(
            *(Column(name, overflow="fold") for name in section.columns), box=box.SIMPLE_HEAD, show_edge=False
        )
        for row in section.rows:
            table.add_row(*map(printable, row))
        console.print(table, soft_wrap=False)
    for item in section.items:
        console.print(f" {printable(item.title)}", style="bold" if item.lines else None)
        for line in item.lines:
            console.print(f"     {printable(line)}")


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields `show(done, failing)`: a bar on a terminal, and a line for each fifth of the run in a log."""
    console = Console(stderr=True, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def show(done: int, failing: int) -> None:
            bar.update(task, completed=done, description=f"{failing:,} failing")
            if not console.is_terminal and total >= 100 and 5 * done // total > 5 * (done - 1) // total:
                console.print(f"{done:,}/{total:,} checks, {failing:,} failing")

        yield show
