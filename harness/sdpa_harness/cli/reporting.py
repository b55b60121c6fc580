"""Implements `compare`, `report`, `merge`, `history` and `coverage`, which read stored runs and need no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from sdpa_cases.errors import suggestion, unknown
from sdpa_harness.errors import UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.briefing import Briefing
from sdpa_harness.report.coverage import coverage_of_run, coverage_of_suite, details, overview
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.sections import printable
from sdpa_harness.report.summary import RunReport
from sdpa_harness.report.terminal import plain_console, print_section, print_summary
from sdpa_harness.results.baseline import baseline_of_job, find_baseline, read_run_or_baseline
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.judge import Change, Judgement
from sdpa_harness.results.records import Run
from sdpa_harness.results.runs import REPORT_FILES, delete_own_files, merge_folders, read_run
from sdpa_harness.runner.request import Request

_HISTORY_LINES = 36  # `history` shortens its sections to fit this many lines of the terminal.
_FAIL_ON = f"Exit with 1 on this change too. Repeatable: {', '.join(change.value for change in Change)}."
_FORMAT = f"Write only this: {', '.join(REPORT_FILES)}. Repeatable."
_BASELINE = "A baseline, a folder of them, a run, or none. Default: the job's."
_BY_VERSION = "Order the runs by torch's version, to compare releases."

FailOn = Annotated[list[Change] | None, Option(metavar="CHANGE", help=_FAIL_ON)]
Details = Annotated[bool, Option("--details", help="Print the whole report, and not only its first screen.")]
_Out = Annotated[Path | None, Option(metavar="DIR", help=f"A folder for {', '.join(REPORT_FILES.values())}.")]
_Formats = Annotated[list[str] | None, Option("--format", metavar="NAME", help=_FORMAT)]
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
    chosen = _prepare_formats(out, formats)
    run = read_run_or_baseline(new)
    baseline = find_baseline(str(old), run.header.environment.platform)
    if baseline is None or baseline.results.keys().isdisjoint(result.key for result in run.results):
        raise UsageError(f"{old} and {new} have no check in common")
    run.header.fail_on = []  # The stored --fail-on applied to the run's original baseline, and not to `old`.
    _add_options(run, gate, require, fail_on)
    reports = [RunReport(Judgement(run, baseline, needs_baseline_checks=True))]
    raise Exit(show_reports(reports, [new], out, chosen, details))


def report(
    runs: Annotated[list[Path], Argument(help="Runs' folders, such as one for each platform.")],
    out: _Out = None,
    baseline: Annotated[str | None, Option(metavar="PATH", help=_BASELINE)] = None,
    fail_on: FailOn = None,
    gate: _Gate = None,
    require: _Require = None,
    formats: _Formats = None,
    details: Details = False,
) -> None:
    chosen, reports = _prepare_formats(out, formats), []
    for path in runs:
        run = read_run_or_baseline(path)
        if baseline is None:
            found = baseline_of_job(path, run.header)
        else:
            found = find_baseline(baseline, run.header.environment.platform)
            run.header.baseline = baseline
            if not found:
                run.header.fail_on = []
        _add_options(run, gate, require, fail_on)
        reports.append(RunReport(Judgement(run, found)))
    raise Exit(show_reports(reports, runs, out, chosen, details))


def _add_options(run: Run, gate: str | None, require: Sequence[str] | None, fail_on: Sequence[Change] | None) -> None:
    """Adds this command's options to the options that are stored in the run's header."""
    guards = {*run.header.guards, *(each.guard for each in run.results if each.guard)}
    if gate is not None and gate not in guards:
        choices = ", ".join(sorted(guards)) or "none"
        raise UsageError(f"the run has no guard {gate!r}; choose from {choices}{suggestion(gate, guards)}")
    run.header.gate = gate or run.header.gate
    run.header.required += require or ()
    run.header.fail_on += [change.value for change in fail_on or ()]


def _prepare_formats(out: Path | None, formats: list[str] | None) -> list[str]:
    """Returns the formats to write, after deleting their old files so that a failure cannot leave stale reports."""
    if formats and not out:
        raise UsageError("--format needs --out")
    chosen = formats or list(REPORT_FILES)
    if others := set(chosen) - REPORT_FILES.keys():
        raise UsageError(unknown("format", min(others), REPORT_FILES, ", one to a --format"))
    if out:
        delete_own_files(out / REPORT_FILES[name] for name in chosen)
    return chosen


def show_reports(
    reports: list[RunReport], paths: Sequence[Path | None], out: Path | None, formats: Sequence[str], details: bool
) -> int:
    """Writes and prints the reports on the runs that are stored at `paths`. Returns the exit code."""
    if out:
        write_reports(reports, out, formats)
    briefing = Briefing(reports)
    _, path = max(zip(reports, paths, strict=True), key=lambda pair: pair[0].outcome.exit_code)
    screen = briefing.first_screen(path if path and path.is_dir() else None, out if "html" in formats else None)
    print_summary(briefing.whole_report() if details else screen, plain_console())
    return briefing.outcome.exit_code


def merge(
    shards: Annotated[list[Path], Argument(help="The folders of all shards of one run.")],
    out: Annotated[Path, Option(metavar="DIR", help="A folder for the whole run's results.jsonl.")],
) -> None:
    run = merge_folders(shards, out)
    plain_console().print(printable(f"merged {len(run.results):,} checks of {run.header.environment.title} into {out}"))


def history(
    runs: Annotated[list[Path], Argument(help="Runs or folders of them, in any order.", metavar="RUN...")],
    out: Annotated[Path | None, Option(metavar="DIR", help="A folder for history.md and history.html.")] = None,
    everything: Annotated[bool, Option("--all", help="Print every line, and what each backend supports.")] = False,
    by_version: Annotated[bool, Option("--by-version/--by-time", help=_BY_VERSION)] = False,
) -> None:
    # These modules import pandas, which takes a second.
    from sdpa_harness.report.history import History
    from sdpa_harness.report.stored_runs import build_timelines, find_runs

    files = [out / "history.md", out / "history.html"] if out else []
    delete_own_files(files)
    found, console = History(build_timelines(find_runs(runs), by_version=by_version)), plain_console()
    console.print(found.headline, style="bold")
    for timeline in found.timelines:
        console.print(printable(timeline.description))
    most = _HISTORY_LINES
    while most > 1 and sum(section.height for section in found.sections(most)) > _HISTORY_LINES:
        most -= 1
    for section in [*found.sections(), *found.support_tables] if everything else found.sections(most):
        print_section(section, console)
    for file in files:
        write_atomically(file, [found.document(file).encode(errors="backslashreplace")])
    if out:
        console.print(f"\nEach cause run by run, and what each backend supports: {printable(str(files[1]))}")
    elif not everything:
        console.print("\n--all prints the rest, and what each backend supports. --out DIR writes a page of all runs.")


def coverage(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run's folder.")] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="In place of a run: what this suite would cover.")] = None,
    backend: Annotated[list[str] | None, Option(metavar="NAME", help="Only this backend. Repeatable.")] = None,
) -> None:
    if (run is None) == (suite is None):
        raise UsageError("give a run's folder or --suite, and not both")
    found = coverage_of_run(read_run(run)) if run else coverage_of_suite(Request(suite=suite).cases())
    if not found:
        raise UsageError(f"{run}: holds no unguarded check of a valid call")
    names = [each.backend for each in found]
    for name in backend or ():
        if name not in names:
            choices = ", ".join(names) + suggestion(name, names)
            raise UsageError(f"no checks of the backend {name!r}; choose from {choices}")
    chosen, console = [each for each in found if each.backend in (backend or names)], plain_console()
    if not run:
        console.print(f"suite {suite}, judged from torch's source: nothing was executed")
    for section in (*map(details, chosen), overview(chosen)):
        print_section(section, console)
