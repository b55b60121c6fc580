"""Implements `coverage`, which shows what each backend executed in a run, or what a suite aims at it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sdpa_harness.errors import UsageError
from sdpa_harness.report.coverage import coverage_of_run, coverage_of_suite, details, overview
from sdpa_harness.report.terminal import plain_console, print_section
from sdpa_harness.results.run_file import read_run
from sdpa_harness.runner.request import Request


def coverage(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run's folder.")] = None,
    suite: Annotated[
        str | None, Option(metavar="NAME", help="In place of a run: what this suite aims at each kernel.")
    ] = None,
    backend: Annotated[list[str] | None, Option(metavar="NAME", help="Only this backend. Repeatable.")] = None,
) -> None:
    if (run is None) == (suite is None):
        raise UsageError("give a run's folder or --suite, and not both")
    found = coverage_of_run(read_run(run)) if run else coverage_of_suite(Request(suite=suite).cases())
    if not found:
        raise UsageError(f"{run}: holds no unguarded check of a valid call")
    names = [each.backend for each in found]
    if unknown := [name for name in backend or () if name not in names]:
        raise UsageError(f"no checks of the backend {unknown[0]!r}; choose from {', '.join(names)}")
    chosen, console = [each for each in found if each.backend in (backend or names)], plain_console()
    if not run:
        console.print(f"suite {suite}, judged from torch's source: nothing was executed")
    for section in (*map(details, chosen), overview(chosen)):
        print_section(section, console)
