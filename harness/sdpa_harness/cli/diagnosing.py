"""Implements `shrink` and `fuzz`, which diagnose failures and search for new ones."""

import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from sdpa_cases.suites import is_capture, own
from sdpa_harness.checks.check import Check
from sdpa_harness.cli.run import record_results
from sdpa_harness.diagnose import bug_report
from sdpa_harness.diagnose import fuzz as fuzzing
from sdpa_harness.diagnose.diagnosis import DEFAULT_SECONDS, Diagnosis
from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import Review, Summary
from sdpa_harness.report.terminal import plain_console, print_section, print_summary
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.judge import Judgement, Outcome
from sdpa_harness.results.records import DEFAULT_TIMEOUT, Result
from sdpa_harness.results.runs import RunRecorder, claimed, clear, read_run
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session

MAX_GROUPS = 20
MAX_FUZZ_FAILURES = 200
FINDINGS = "findings.toml"

Backends = Annotated[list[str] | None, Option(metavar="NAME", help=HELP["backend"])]
Device = Annotated[str | None, Option(metavar="NAME", help=HELP["device"])]
KnownIssues = Annotated[list[Path] | None, Option(metavar="FILE", help=HELP["known-issues"])]
Jobs = Annotated[int, Option(metavar="N", min=1, max=256, help="Worker processes.")]
Timeout = Annotated[float, Option(metavar="S", help=HELP["timeout"])]


def shrink(
    what: Annotated[str, Argument(metavar="RUN_OR_CASE", help="A run's folder, a case id, or the name of a case.")],
    out: Annotated[Path, Option(metavar="DIR", help="For repro.py and bug-report.md.")] = Path("shrunk"),
    backend: Backends = None,
    guard: Annotated[str | None, Option(metavar="NAME", help="For a case that fails only under this guard.")] = None,
    suite: Annotated[str | None, Option(metavar="FILE", help="The capture that the case comes from.")] = None,
    device: Device = None,
    known_issues: KnownIssues = None,
    jobs: Jobs = 2,
    timeout: Timeout = DEFAULT_TIMEOUT,
    minutes: Annotated[float, Option(metavar="N", min=0, help="For the experiments on one failure.")] = DEFAULT_SECONDS
    / 60,
    repeat: Annotated[int, Option(metavar="N", help=f"{HELP['repeat']} Default: as in the run.")] = 0,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    request = Request(
        backends=backend or (),
        guards=[guard or "none"],
        baseline="none",
        known_issues=known_issues or (),
        timeout=timeout,
        repeat=repeat,
    )
    from_run = "-lq" not in what and ("/" in what or Path(what).exists())
    if from_run:
        run = read_run(Path(what))
        if not run.header.complete:
            plain_console().print(
                f"the run did not finish, so it may lack failures; it has {len(run.results):,} checks"
            )
        checks = bug_report.one_of_each_group([each for each in run.results if not backend or each.backend in backend])
        stored = run.header.suite if run.header.suite and is_capture(run.header.suite) else None
        needs_capture = any(check.case.problem.is_captured for check in checks)
        request = replace(request, backends=(), device=device or run.header.environment.device)
        request = replace(
            request,
            suite=(suite or stored) if needs_capture else None,
            repeat=repeat or run.header.repeat,
            known_issues=known_issues or run.header.known_issues,
            timeout=run.header.timeout if timeout == DEFAULT_TIMEOUT else timeout,
        )
    else:
        request = replace(request, suite=suite, case_ids=[what], device=device)
    try:
        with closing(Session(request, jobs=jobs, spread=True)) as session:
            checks = checks if from_run else _failing_checks(session, guard)
            diagnoses = _diagnosed(session, checks, out, 60 * minutes)
    except KeyboardInterrupt:
        raise HarnessError("interrupted") from None
    scripts, unrepeated = (
        sum(bool(each.reproduction) for each in diagnoses),
        sum(not each.rate[0] for each in diagnoses),
    )
    verdict = f"{scripts} of {len(diagnoses)} failures have a verified reproduction"
    verdict += f"; {unrepeated} did not come back" if unrepeated else ""
    outcome = Outcome(0 if scripts == len(diagnoses) else 2, verdict if checks else "the run holds no failure")
    print_summary(Summary(outcome, []), plain_console())
    raise typer.Exit(outcome.exit_code)


def _failing_checks(session: Session, guard: str | None) -> list[Check]:
    """Returns a check for each way in which the case fails. If it does not fail, returns one check to retry."""
    planned = [check for check in session.plan.checks if (check.guard is None) == (guard in (None, "none"))]
    if not planned:
        raise UsageError(f"the guard {guard} does not alter this case")
    if len(planned) == 1:
        return planned
    results = [session.run_check(check) for check in planned]
    executed = [check for check, result in zip(planned, results, strict=True) if result.status == "pass"]
    return bug_report.one_of_each_group(results) or (executed or planned)[-1:]


def _diagnosed(session: Session, checks: list[Check], out: Path, seconds: float) -> list[Diagnosis]:
    console, diagnoses = plain_console(), []
    bug_report.clear(out)
    if checks[MAX_GROUPS:]:
        console.print(f"{len(checks)} groups of failures; the first {MAX_GROUPS} are shrunk")
    with closing(bug_report.diagnose_all(session, bug_report.numbered(checks[:MAX_GROUPS], out), seconds)) as found:
        for diagnosis, folder in found:
            diagnoses.append(diagnosis)
            print_section(
                Section(str(folder), items=[bug_report.item(diagnosis, folder, session.plan.header)]), console
            )
    return diagnoses


def fuzz(
    minutes: Annotated[float, Option(metavar="N", min=0, max=24 * 60, help="For the search. Shrinking follows.")] = 5,
    seed: Annotated[int, Option(metavar="S", min=0, help="The same seed gives the same cases.")] = 0,
    cases: Annotated[int | None, Option(metavar="N", min=1, help="Stop after this many cases.")] = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the run, the findings and their reproductions.")] = Path(
        "fuzzed"
    ),
    backend: Backends = None,
    device: Device = None,
    known_issues: KnownIssues = None,
    jobs: Jobs = 2,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    request = Request(
        backends=backend or (),
        guards=["none"],
        device=device,
        baseline="none",
        known_issues=known_issues or (),
        timeout=timeout,
    )
    try:
        with claimed(out), closing(Session(request, jobs=jobs, spread=True)) as session:
            clear([out / FINDINGS])
            recorder = RunRecorder(msgspec.structs.replace(session.plan.header, suite=f"fuzz, seed {seed}"), out)
            results = fuzzing.fuzz(session, seed, 60 * minutes, cases)
            cut_short = record_results(results, recorder, session.plan.judge, None, MAX_FUZZ_FAILURES)
            review = Review(Judgement(recorder.finish(complete=not cut_short, why_not=cut_short)))
            write_reports([review], out)
            print_summary(review.summary, plain_console())
            checks = bug_report.one_of_each_group([each for each in review.run.results if not each.known])
            _write_findings(out, [], checks)
            if checks and not cut_short:
                with closing(Session(request, jobs=jobs, spread=True)) as afterwards:
                    session.close()
                    diagnoses = _diagnosed(afterwards, checks, out / "shrunk", DEFAULT_SECONDS)
                _write_findings(out, [each.smallest for each in diagnoses if each.smallest], checks)
                plain_console().print(
                    f"\nFAILED: {len(checks)} groups of new failures; their cases are in {out / FINDINGS}"
                )
    except KeyboardInterrupt:
        raise HarnessError("interrupted") from None
    raise typer.Exit(review.outcome.exit_code)


def _write_findings(out: Path, smallest: list[Result], checks: list[Check]) -> None:
    ids = dict.fromkeys([*(result.case for result in smallest), *(check.case.id for check in checks)])
    if ids:
        suite = msgspec.toml.encode({"schema": own.SCHEMA, "cases": list(ids)})
        write_atomically(out / FINDINGS, [b"# sdpa-harness fuzz found these cases.\n", suite])
