"""Implements `shrink`, which reduces a failure to a small case and a script, and `fuzz`, which tries random cases."""

import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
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
from sdpa_harness.diagnose.diagnosis import CAPTURE, DEFAULT_SECONDS, Diagnosis, diagnose, one_of_each_group
from sdpa_harness.diagnose.repro import SCRIPT
from sdpa_harness.diagnose.script import VALUES_FILE
from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.briefing import Briefing
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import RunReport, Summary
from sdpa_harness.report.terminal import plain_console, print_section, print_summary
from sdpa_harness.results.files import as_usage_error, write_atomically
from sdpa_harness.results.judge import Judgement, Outcome
from sdpa_harness.results.records import DEFAULT_TIMEOUT, Result
from sdpa_harness.results.runs import (
    RunRecorder,
    claim_folder,
    delete_own_files,
    foreign_file_error,
    read_run,
    require_own_files,
)
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session, map_over_workers
from sdpa_harness.runner.worker import Worker

MAX_GROUPS = 20
MAX_FUZZ_FAILURES = 200
FINDINGS = "findings.toml"
REPORT = "bug-report.md"

Backends = Annotated[list[str] | None, Option(metavar="NAME", help=HELP["backend"])]
Device = Annotated[str | None, Option(metavar="NAME", help=HELP["device"])]
KnownIssues = Annotated[list[Path] | None, Option(metavar="FILE", help=HELP["known-issues"])]
Jobs = Annotated[int, Option(metavar="N", min=1, max=256, help="Worker processes.")]
Timeout = Annotated[float, Option(metavar="S", help=HELP["timeout"])]
ShrinkMinutes = Annotated[float, Option(metavar="N", min=0, help="For the experiments on one failure.")]
FuzzFolder = Annotated[Path, Option(metavar="DIR", help="For the run, the findings and their reproductions.")]


@contextmanager
def _interruptible() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise HarnessError("interrupted") from None


def shrink(
    what: Annotated[str, Argument(metavar="RUN_OR_CASE", help="A run's folder, a case id, or the name of a case.")],
    out: Annotated[Path, Option(metavar="DIR", help="For repro.py and bug-report.md.")] = Path("shrunk"),
    backend: Backends = None,
    guard: Annotated[str | None, Option(metavar="NAME", help="For a case that fails only under this guard.")] = None,
    patch: Annotated[str | None, Option(metavar="NAME", help="For a model that fails under this patch.")] = None,
    suite: Annotated[str | None, Option(metavar="FILE", help="The capture that the case comes from.")] = None,
    device: Device = None,
    known_issues: KnownIssues = None,
    jobs: Jobs = 2,
    timeout: Annotated[float | None, Option(metavar="S", help=f"{HELP['timeout']} Default: as in the run.")] = None,
    minutes: ShrinkMinutes = DEFAULT_SECONDS / 60,
    repeat: Annotated[int, Option(metavar="N", help=f"{HELP['repeat']} Default: as in the run.")] = 0,
) -> None:
    backend, known_issues = backend or [], known_issues or []
    request = Request(guards=[guard or "none"], baseline="none", device=device, repeat=repeat)
    request = request if timeout is None else replace(request, timeout=timeout)
    from_run = "/" in what or os.path.exists(what)  # Unlike Path.exists, this takes an id that is too long for a name.
    if from_run:
        run = read_run(Path(what))
        header, results = run.header, run.results
        if not header.complete:
            plain_console().print(f"the run did not finish, so it may lack failures; it has {len(results):,} checks")
        checks = one_of_each_group([each for each in results if not backend or each.backend in backend], header.patches)
        capture = header.suite if header.suite and is_capture(header.suite) else None
        request = replace(
            request,
            device=device or header.environment.device,
            suite=(suite or capture) if any(check.case.problem.is_captured for check in checks) else None,
            repeat=repeat or header.repeat,
            known_issues=known_issues or header.known_issues,
            timeout=header.timeout if timeout is None else timeout,
        )
    else:
        request = replace(request, backends=backend, case_ids=[what], suite=suite, known_issues=known_issues)
        request = replace(request, patches=[patch] if patch else [])
    with _interruptible(), closing(Session(request, jobs=jobs, use_all_jobs=True)) as session:
        if not from_run:
            checks = _failing_checks(session, patch or guard)
        diagnoses = _diagnose_all(session, checks, out, 60 * minutes)
    scripts = sum(each.reproduction is not None for each in diagnoses)
    verdict = f"{scripts} of {len(diagnoses)} failures have a verified reproduction"
    if not_reproduced := sum(not each.rate[0] for each in diagnoses):
        verdict += f"; {not_reproduced} did not come back"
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
    return one_of_each_group(results, session.request.patches) or (executed or planned)[-1:]


def _diagnose_all(session: Session, checks: list[Check], out: Path, seconds: float) -> list[Diagnosis]:
    """Diagnoses each failure into a folder of its own, with a bug report, and prints each diagnosis as it comes."""
    console, header, diagnoses = plain_console(), session.plan.header, []
    _remove_earlier_reproductions(out)
    if len(checks) > MAX_GROUPS:
        console.print(f"{len(checks)} groups of failures; the first {MAX_GROUPS} are shrunk")
        checks = checks[:MAX_GROUPS]

    def diagnose_one(worker: Worker, check: Check) -> Iterator[tuple[Diagnosis, Path]]:
        folder = out / str(checks.index(check) + 1) if len(checks) > 1 else out
        diagnosis = diagnose(session, worker, check, folder, seconds)
        if diagnosis.rate[0]:
            write_atomically(folder / REPORT, [bug_report.markdown(diagnosis, header.environment).encode()])
        yield diagnosis, folder

    # Captures, models and huge cases run serially: threads share the open captures, and a huge case needs all memory.
    problems = (check.case.problem for check in checks)
    serial = any(each.is_captured or each.huge or each.is_model for each in problems)
    workers = session.workers()[:1] if serial else session.workers()
    with closing(map_over_workers(iter(dict.fromkeys(checks)), workers, diagnose_one)) as found:
        for diagnosis, folder in found:
            diagnoses.append(diagnosis)
            print_section(Section(str(folder), items=[bug_report.terminal_item(diagnosis, folder, header)]), console)
    return diagnoses


def _remove_earlier_reproductions(out: Path) -> None:
    """Removes the files of an earlier `shrink`. A capture file is kept, since it may be the input now."""
    with as_usage_error(out):
        earlier = [out, *(each for each in out.glob("*/") if each.is_dir() and each.name.isdecimal())]
        require_own_files(folder / name for folder in earlier for name in (SCRIPT, REPORT, CAPTURE))
        for folder in earlier:  # The values file has no header, so it counts as ours if our script is beside it.
            if (folder / VALUES_FILE).exists() and not (folder / SCRIPT).exists():
                raise foreign_file_error(folder / VALUES_FILE)
        for folder in earlier:
            for name in (SCRIPT, VALUES_FILE, REPORT):
                (folder / name).unlink(missing_ok=True)
            if folder != out and not any(folder.iterdir()):
                folder.rmdir()


def fuzz(
    minutes: Annotated[float, Option(metavar="N", min=0, max=24 * 60, help="For the search. Shrinking follows.")] = 5,
    seed: Annotated[int, Option(metavar="S", min=0, help="The same seed gives the same cases.")] = 0,
    cases: Annotated[int | None, Option(metavar="N", min=1, help="Stop after this many cases.")] = None,
    out: FuzzFolder = Path("fuzzed"),
    backend: Backends = None,
    device: Device = None,
    known_issues: KnownIssues = None,
    jobs: Jobs = 2,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    console = plain_console()
    unguarded = Request(guards=["none"], baseline="none", device=device, timeout=timeout)
    request = replace(unguarded, backends=backend or (), known_issues=known_issues or ())
    with _interruptible(), claim_folder(out), closing(Session(request, jobs=jobs, use_all_jobs=True)) as session:
        delete_own_files([out / FINDINGS])
        recorder = RunRecorder(msgspec.structs.replace(session.plan.header, suite=f"fuzz, seed {seed}"), out)
        results = fuzzing.fuzz(session, seed, 60 * minutes, cases)
        cut_short = record_results(results, recorder, session.plan.judge, None, MAX_FUZZ_FAILURES)
        report = RunReport(Judgement(recorder.finish(complete=not cut_short, why_not=cut_short)))
        write_reports([report], out)
        print_summary(Briefing([report]).whole_report(), console)
        checks = one_of_each_group([each for each in report.run.results if not each.known])
        _write_findings(out, [], checks)
        if checks and not cut_short:
            session.close()  # The search may have interrupted its workers. New ones start when they are needed.
            diagnoses = _diagnose_all(session, checks, out / "shrunk", DEFAULT_SECONDS)
            _write_findings(out, [each.smallest for each in diagnoses if each.smallest], checks)
            console.print(f"\nFAILED: groups of new failures: {len(checks)}; their cases are in {out / FINDINGS}")
    raise typer.Exit(report.outcome.exit_code)


def _write_findings(out: Path, smallest: list[Result], checks: list[Check]) -> None:
    ids = dict.fromkeys([*(result.case for result in smallest), *(check.case.id for check in checks)])
    if ids:
        suite = msgspec.toml.encode({"schema": own.SCHEMA, "cases": list(ids)})
        write_atomically(out / FINDINGS, [b"# sdpa-harness fuzz found these cases.\n", suite])
