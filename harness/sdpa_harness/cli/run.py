"""Implements `run`, which checks kernels and reports, and `baseline update`, which stores results as the baseline."""

import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sdpa_harness.cli.reporting import Details, FailOn, show_reports
from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.option_help import HELP, WHERE
from sdpa_harness.report.causes import cause_items, format_checks
from sdpa_harness.report.formats import USUAL_FORMATS
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import RunReport
from sdpa_harness.report.terminal import plain_console, print_section, progress
from sdpa_harness.results.baseline import open_for_update
from sdpa_harness.results.failures import covers
from sdpa_harness.results.judge import Judge, JudgedCheck, Judgement
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import FAILURES, Result
from sdpa_harness.results.runs import RunRecorder, claim_folder, read_run, results_to_keep, set_aside
from sdpa_harness.runner.plan import Plan
from sdpa_harness.runner.process import import_seconds, import_timeout_message
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.settings import read_settings, with_settings

_JOBS = "Worker processes. Default: 2, or one for each GPU."
_MINUTES = "Run the cases that cover most first, and stop after this long."
baseline_app = typer.Typer(no_args_is_help=True)


def run(
    context: typer.Context,  # Most options below are read through `context.params`.
    suite: Annotated[str | None, Option(metavar="NAME", help=HELP["suite"])] = None,
    case: Annotated[list[str] | None, Option(metavar="ID", help=HELP["case"])] = None,
    model: Annotated[list[str] | None, Option(metavar="MODULE:FUNCTION", help=HELP["model"])] = None,
    patch: Annotated[list[str] | None, Option(metavar="MODULE:FUNCTION", help=HELP["patch"])] = None,
    where: Annotated[list[str] | None, Option(metavar="AXIS=VALUES", help=WHERE)] = None,
    values: Annotated[str | None, Option(metavar="KIND", help=HELP["values"])] = None,
    backend: Annotated[list[str] | None, Option(metavar="NAME", help=HELP["backend"])] = None,
    guard: Annotated[list[str] | None, Option(metavar="NAME", help=HELP["guard"])] = None,
    device: Annotated[str | None, Option(metavar="NAME", help=HELP["device"])] = None,
    require: Annotated[list[str] | None, Option(metavar="NAME", help=HELP["require"])] = None,
    gate: Annotated[str | None, Option(metavar="GUARD", help=HELP["gate"])] = None,
    baseline: Annotated[str | None, Option(metavar="PATH", help=HELP["baseline"])] = None,
    base: Annotated[str | None, Option(metavar="REF", help=HELP["base"])] = None,
    known_issues: Annotated[list[Path] | None, Option(metavar="FILE", help=HELP["known-issues"])] = None,
    jobs: Annotated[int | None, Option(metavar="N", min=1, max=256, help=_JOBS)] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help=HELP["shard"])] = None,
    timeout: Annotated[float | None, Option(metavar="S", help=f"{HELP['timeout']} Default: 60.")] = None,
    repeat: Annotated[int | None, Option(metavar="N", help=HELP["repeat"])] = None,
    max_failures: Annotated[int | None, Option(metavar="N", min=1, help="Stop after this many new failures.")] = None,
    minutes: Annotated[float | None, Option(metavar="N", help=_MINUTES)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help=HELP["out"])] = None,
    label: Annotated[str | None, Option(metavar="TEXT", help=HELP["label"])] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the results that --out holds, and make the rest.")] = False,
    fail_on: FailOn = None,
    details: Details = False,
) -> None:
    given = context.params | {"fail_on": [change.value for change in fail_on or ()]}
    try:
        options = with_settings(given | {"resume": resume or None, "details": details or None}, read_settings())
    except UsageError:
        set_aside(out, baseline)
        raise
    out, resume = Path(options["out"]) if "out" in options else None, options.get("resume", False)
    if resume and not out:
        raise UsageError("--resume needs --out, the folder of the run to continue")
    with claim_folder(out, inputs=[options.get("baseline")]):
        report = _execute(Request.from_options(options), options.get("jobs"), options.get("max_failures"), out, resume)
        raise typer.Exit(show_reports([report], [out], out, USUAL_FORMATS, options.get("details", False)))


def _execute(request: Request, jobs: int | None, max_failures: int | None, out: Path | None, resume: bool) -> RunReport:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled job leaves the same files as Ctrl-C.
    with _import_time_limit(request):
        session = Session(request, jobs=jobs, start_early=True)
    with closing(session):
        try:
            plan = session.plan
        except KeyboardInterrupt:
            raise HarnessError("interrupted") from None
        kept = _results_to_resume(out, plan) if resume and out else []
        recorder, baseline = RunRecorder(plan.header, out, kept), plan.judge.baseline
        recorder.copy_baseline(baseline.path if baseline else None)
        results = session.run_plan({result.key for result in kept})
        why_stopped = record_results(results, recorder, plan.judge, len(plan.checks), max_failures)
    done = recorder.run.results
    reach = plan.time_limit.reach(done) if plan.time_limit and not why_stopped else None
    complete = len(done) == len(plan.checks) and not why_stopped
    return RunReport(Judgement(recorder.finish(complete=complete, why_not=why_stopped, reach=reach), baseline))


@contextmanager
def _import_time_limit(request: Request) -> Iterator[None]:
    """Puts a time limit on the block, since a suite may be a user's module that this process imports itself."""

    def give_up(*_: object) -> None:
        raise TimeoutError(import_timeout_message(request.timeout))

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, import_seconds(request.timeout))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _results_to_resume(out: Path, plan: Plan) -> list[Result]:
    kept, outdated = results_to_keep(out, plan.header, {check.key for check in plan.checks})
    if outdated:
        print(f"{outdated:,} results are made again: nothing proves that they still hold", file=sys.stderr)
    by_key = {result.key: result for result in kept}
    for result in kept:
        mark_known(result, plan.known_issues)
        if result.rerun:
            result.rerun = plan.header.command(result)
        ungated = by_key.get(result.key.unguarded()) if result.guard else None
        result.newly_accepted = plan.is_newly_accepted(result, ungated)
    return kept


def record_results(
    results: Generator[Result, None, None],
    recorder: RunRecorder,
    judge: Judge,
    total: int | None,
    max_failures: int | None,
) -> str | None:
    """Records the results as they arrive. Returns why the run was interrupted, or None."""
    failing = 0
    try:
        with progress(total) as show, closing(results):
            for result in results:
                recorder.add(result)
                failing += judge.check(result).fails_the_job
                show(len(recorder.run.results), failing)
                if failing == max_failures and len(recorder.run.results) != total:
                    recorder.run.header.stopped_at_failures = True
                    break
    except KeyboardInterrupt:
        return "it was interrupted"
    except HarnessError as error:
        return f"the harness failed: {error}"
    return None


@baseline_app.command()
def update(
    run: Annotated[Path | None, Argument(help="A run's folder. Without it, a suite is run now.")] = None,
    baseline: Annotated[Path | None, Option(metavar="PATH", help="A file or folder. Default: baselines/.")] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help=HELP["suite"])] = None,
    backend: Annotated[list[str] | None, Option(metavar="NAME", help=HELP["backend"])] = None,
    device: Annotated[str | None, Option(metavar="NAME", help=HELP["device"])] = None,
) -> None:
    """Accept a run, failures included, as its platform's baseline. Checks that it lacks are kept."""
    if run and (suite or backend or device):
        raise UsageError("give a run's folder, or --suite, --backend and --device for a new run, not both")
    settings = read_settings()
    if settings.get("baseline", "none") != "none":
        baseline = baseline or Path(settings["baseline"])
    if run:
        accepted = read_run(run)
    else:
        options = with_settings({"suite": suite, "backend": backend, "device": device, "baseline": "none"}, settings)
        request = Request.from_options(options | {"base": None, "shard": None, "minutes": None})
        report = _execute(request, options.get("jobs"), max_failures=None, out=None, resume=False)
        show_reports([report], paths=[None], out=None, formats=(), details=False)
        accepted = report.run
    accepted.header.gate, accepted.header.fail_on = None, []  # A baseline records every check regardless.
    with open_for_update(baseline, accepted) as stored:
        report = RunReport(Judgement(accepted, stored))
        sections = [each for each in report.baseline_sections() if each.on_first_screen and (each.rows or each.items)]
        stored.accept(accepted)
    new = [cause for cause in report.causes if any(map(_is_newly_accepted, cause.members))]
    count = sum(_is_newly_accepted(check) for cause in new for check in cause.members)
    if new:
        title = f"Newly accepted, so that they no longer fail a run: {format_checks(count)}"
        sections.append(Section(title, items=cause_items(new, accepted.header, most=len(new))))
    console = plain_console()
    for section in sections:
        print_section(section, console)
    failing = sum(result.status in FAILURES for result in accepted.results)
    console.print(f"\nrecorded {len(accepted.results):,} checks, {failing:,} of them failing, in {stored.path}")


def _is_newly_accepted(check: JudgedCheck) -> bool:
    if check.result.is_wrong:
        return not (check.before and covers(check.before, check.result))
    return check.fails_the_job
