"""Implements `compare`, `report` and `merge`, which work on stored runs and do not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from sdpa_harness.errors import UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.first_screen import first_screen
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import Review, overall
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.baseline import baseline_of_job, find_baseline, read_run_or_baseline
from sdpa_harness.results.changes import Change
from sdpa_harness.results.files import checksum
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.out_folder import claimed, clear
from sdpa_harness.results.parts import merged
from sdpa_harness.results.records import Run
from sdpa_harness.results.run_file import JOB_BASELINE, REPORT_FILES, RESULTS_FILE, RunRecorder, read_run, results_file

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
