"""Implements `compare`, `report` and `merge`, which work on stored runs and do not import torch.

Implements `history`, which works on stored runs and does not import torch.

Implements `coverage`, which shows what each backend executed in a run, or what a suite aims at it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from sdpa_harness.errors import UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.coverage import coverage_of_run, coverage_of_suite, details, overview
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import Review, first_screen, overall
from sdpa_harness.report.terminal import plain_console, print_section, print_summary
from sdpa_harness.results.baseline import baseline_of_job, find_baseline, read_run_or_baseline
from sdpa_harness.results.files import checksum, write_atomically
from sdpa_harness.results.judge import Change, Judgement
from sdpa_harness.results.partial_runs import merged
from sdpa_harness.results.records import Run
from sdpa_harness.results.runs import (
    JOB_BASELINE,
    REPORT_FILES,
    RESULTS_FILE,
    RunRecorder,
    claimed,
    clear,
    read_run,
    results_file,
)
from sdpa_harness.runner.request import Request

FailOn = Annotated[
    list[Change] | None,
    Option(
        metavar="CHANGE",
        help=f"Exit with 1 on this change too. Repeatable: {', '.join(each.value for each in Change)}.",
    ),
]
Details = Annotated[bool, Option("--details", help="Print the whole report, and not only its first screen.")]
_Out = Annotated[Path | None, Option(metavar="DIR", help=f"A folder for {', '.join(REPORT_FILES.values())}.")]
_Formats = Annotated[
    list[str] | None,
    Option("--format", metavar="NAME", help=f"Write only this: {', '.join(REPORT_FILES)}. Repeatable."),
]
_Gate = Annotated[str | None, Option(metavar="GUARD", help=HELP["gate"])]
_Require = Annotated[list[str] | None, Option(metavar="NAME", help=HELP["require"])]


def compare(
    old: Annotated[Path, Argument(help="A run's folder, a baseline, or a folder of baselines.")],
    new: Annotated[Path, Argument(help="A run's folder or a baseline.")],
    out: _Out = None,
    fail_on: FailOn = None,
    gate: _Gate = None,
    require: _Require = None,
    formats: _Formats = None,
    details: Details = False,
) -> None:
    chosen = _cleared_formats(out, formats)
    run = read_run_or_baseline(new)
    baseline = find_baseline(str(old), run.header.environment.platform)
    if baseline is None or baseline.results.keys().isdisjoint(result.key for result in run.results):
        raise UsageError(f"{old} and {new} have no check in common")
    run.header.fail_on = []  # The job's were about its own baseline.
    judgement = Judgement(_with_options(run, gate, require, fail_on), baseline, asks_for_baseline=True)
    _conclude([Review(judgement)], [new], out, chosen, details)


def report(
    runs: Annotated[list[Path], Argument(help="Runs' folders, such as one for each platform.")],
    out: _Out = None,
    baseline: Annotated[
        str | None, Option(metavar="PATH", help="A baseline, a folder of them, a run, or none. Default: the job's.")
    ] = None,
    fail_on: FailOn = None,
    gate: _Gate = None,
    require: _Require = None,
    formats: _Formats = None,
    details: Details = False,
) -> None:
    chosen, reviews = _cleared_formats(out, formats), []
    for path in runs:
        run = read_run_or_baseline(path)
        if baseline is None:
            found = baseline_of_job(path, run.header)
        else:
            found = find_baseline(baseline, run.header.environment.platform)
            run.header.baseline, run.header.fail_on = baseline, run.header.fail_on if found else []
        reviews.append(Review(Judgement(_with_options(run, gate, require, fail_on), found)))
    _conclude(reviews, runs, out, chosen, details)


def merge(
    shards: Annotated[list[Path], Argument(help="The folders of all shards of one run.")],
    out: Annotated[Path, Option(metavar="DIR", help=f"A folder for the whole run's {RESULTS_FILE}.")],
) -> None:
    files = [results_file(path).resolve() for path in shards]
    with claimed(out, inputs=shards):
        if len(set(files)) < len(files):
            raise UsageError("a shard is given twice")
        run = merged({path: read_run(path) for path in shards})
        if len({checksum(file.with_name(JOB_BASELINE)) for file in files}) > 1:
            raise UsageError(f"the shards were judged against different baselines, or some lack their {JOB_BASELINE}")
        recorder, copy = RunRecorder(run.header, out, run.results), files[0].with_name(JOB_BASELINE)
        recorder.keep_copy(copy if copy.exists() else None)
        recorder.finish(complete=True)
    plain_console().print(printable(f"merged {len(run.results):,} checks of {run.header.environment.title} into {out}"))


def _with_options(run: Run, gate: str | None, require: Sequence[str] | None, fail_on: Sequence[Change] | None) -> Run:
    """Adds this command's options to the rules that the run has stored."""
    header = run.header
    guards = {*header.guards, *(each.guard for each in run.results if each.guard)}
    if gate is not None and gate not in guards:
        raise UsageError(f"the run has no guard {gate!r}; choose from {', '.join(sorted(guards)) or 'none'}")
    header.gate = gate or header.gate
    header.required += require or ()
    header.fail_on += [change.value for change in fail_on or ()]
    return run


def _cleared_formats(out: Path | None, formats: Sequence[str] | None) -> Sequence[str]:
    """Returns the formats to write, after deleting their old files so that a failure cannot leave stale reports."""
    if formats and not out:
        raise UsageError("--format needs --out")
    if unknown := set(formats or ()) - REPORT_FILES.keys():
        raise UsageError(f"unknown format {min(unknown)!r}; choose from {', '.join(REPORT_FILES)}, one to a --format")
    chosen = formats or list(REPORT_FILES)
    if out:
        clear(out / REPORT_FILES[name] for name in chosen)
    return chosen


def _conclude(
    reviews: Sequence[Review], paths: Sequence[Path], out: Path | None, formats: Sequence[str], details: bool
) -> NoReturn:
    if out:
        write_reports(reviews, out, formats)
    console, outcome = plain_console(), overall(reviews)
    for review, path in zip(reviews, paths, strict=True):
        screen = first_screen(review, path if path.is_dir() else None, out if "html" in formats else None)
        print_summary(review.summary if details else screen, console)
    if len(reviews) > 1:
        console.print(f"\n{outcome.word}: {outcome.verdict}")
    raise typer.Exit(outcome.exit_code)


MARKDOWN_FILE, PAGE_FILE = "history.md", "history.html"
_HISTORY_LINES = 36  # The topics get this many, between the line for each platform and the last.


def history(
    runs: Annotated[list[Path], Argument(help="Runs or folders of them, in any order.", metavar="RUN...")],
    out: Annotated[Path | None, Option(metavar="DIR", help=f"A folder for {MARKDOWN_FILE} and {PAGE_FILE}.")] = None,
    everything: Annotated[bool, Option("--all", help="Print every line, and what each backend takes.")] = False,
    by_version: Annotated[
        bool, Option("--by-version/--by-time", help="Order the runs by torch's version, to compare releases.")
    ] = False,
) -> None:
    # These take a second to import, which --help should not.
    from sdpa_harness.report.history import History
    from sdpa_harness.report.stored_runs import find_runs
    from sdpa_harness.report.timelines import timelines

    files = [out / MARKDOWN_FILE, out / PAGE_FILE] if out else []
    clear(files)
    found = History(timelines(find_runs(runs), by_version=by_version))
    console = plain_console()
    console.print(found.headline, style="bold")
    for timeline in found.timelines:
        console.print(printable(timeline.extent))
    for most in range(_HISTORY_LINES, 0, -1):
        sections = found.sections(most)
        if sum(section.height for section in sections) <= _HISTORY_LINES:
            break
    for section in [*found.sections(), *found.matrices] if everything else sections:
        print_section(section, console)
    for file in files:
        write_atomically(file, [found.document(file.name).encode(errors="backslashreplace")])
    if out:
        console.print(f"\nThe course of each cause, and what each backend takes: {printable(str(out / PAGE_FILE))}")
    elif not everything:
        console.print("\n--all prints the rest, and what each backend takes. --out DIR writes a page with every run.")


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
