"""Implements `baseline update`, which accepts a run as its platform's baseline."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sdpa_harness.cli.run import execute
from sdpa_harness.errors import UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.causes import items
from sdpa_harness.report.examples import checks
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import Review
from sdpa_harness.report.terminal import plain_console, print_section
from sdpa_harness.results.baseline import updating
from sdpa_harness.results.failures import covers
from sdpa_harness.results.judge import Judged, Judgement
from sdpa_harness.results.records import FAILURES
from sdpa_harness.results.run_file import read_run
from sdpa_harness.runner.request import Request

app = typer.Typer(no_args_is_help=True)


@app.command()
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
    if run:
        accepted = read_run(run)
    else:
        request = Request(suite=suite, backends=backend or (), device=device, baseline="none")
        accepted = execute(request).run
    accepted.header.gate, accepted.header.fail_on = None, []  # Every check is recorded.
    with updating(baseline, accepted) as stored:
        review = Review(Judgement(accepted, stored))
        sections = [each for each in review.details if each.urgent]
        stored.accept(accepted)
    new = [cause for cause in review.causes if any(map(_is_newly_accepted, cause.members))]
    count = sum(_is_newly_accepted(check) for cause in new for check in cause.members)
    if new:
        title = f"Newly accepted, so that they no longer fail a run: {checks(count)}"
        sections.append(Section(title, items=items(new, accepted.header, most=len(new))))
    console = plain_console()
    for section in sections:
        print_section(section, console)
    failing = sum(result.status in FAILURES for result in accepted.results)
    console.print(f"\nrecorded {len(accepted.results):,} checks, {failing:,} of them failing, in {stored.path}")


def _is_newly_accepted(check: Judged) -> bool:
    if check.result.is_wrong:
        return not (check.before and covers(check.before, check.result))
    return check.fails_the_job
