"""Diagnoses several failures, each into a folder with its bug report."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from sdpa_cases.kinds.model import ModelProblem
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.diagnose.diagnosis import CAPTURE, Diagnosis, diagnose
from sdpa_harness.diagnose.repro import SCRIPT
from sdpa_harness.diagnose.script import VALUES_FILE
from sdpa_harness.diagnose.wording import bug_report
from sdpa_harness.report.grouping import group_results
from sdpa_harness.results.files import blaming, write_atomically
from sdpa_harness.results.out_folder import foreign_file, require_ours
from sdpa_harness.results.records import FAILURES, Result, case_of
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker
from sdpa_harness.workers.pool import spread

REPORT = "bug-report.md"


def one_of_each_group(results: Sequence[Result]) -> list[Check]:
    """Returns one check for each group of failures, with new failures before known issues."""
    groups = group_results([result for result in results if result.status in FAILURES], results)
    examples = sorted((group.example for group in groups), key=lambda result: result.known is not None)
    return [
        Check(case_of(each.reproducer or each.case), Target(each.backend), Target(each.guard) if each.guard else None)
        for each in examples
    ]


def diagnose_all(
    session: Session, folders: dict[Check, Path], seconds: float
) -> Generator[tuple[Diagnosis, Path], None, None]:
    def diagnose_one(worker: Worker, check: Check) -> Iterator[tuple[Diagnosis, Path]]:
        folder = folders[check]
        diagnosis = diagnose(session, worker, check, folder, seconds)
        if diagnosis.rate[0]:
            write_atomically(folder / REPORT, [bug_report(diagnosis, session.plan.header.environment).encode()])
        yield diagnosis, folder

    # Captures that are in use belong to the process, and a huge case wants all of the memory.
    problems = (check.case.problem for check in folders)
    alone = any(each.is_captured or each.huge or isinstance(each, ModelProblem) for each in problems)
    return spread(iter(folders), session.workers()[: 1 if alone else None], diagnose_one)


def clear(out: Path) -> None:
    """Remove what would speak of an earlier failure. A capture stays, since it may be what is shrunk now."""
    with blaming(out):
        earlier = [out, *(each for each in out.glob("*/") if each.is_dir() and each.name.isdecimal())]
        require_ours(folder / name for folder in earlier for name in (SCRIPT, REPORT, CAPTURE))
        for folder in earlier:  # Raw values have no mark, so they are ours if they lie beside our script.
            if (folder / VALUES_FILE).exists() and not (folder / SCRIPT).exists():
                raise foreign_file(folder / VALUES_FILE)
        for folder in earlier:
            for name in (SCRIPT, VALUES_FILE, REPORT):
                (folder / name).unlink(missing_ok=True)
            if folder != out and not any(folder.iterdir()):
                folder.rmdir()


def numbered(checks: Sequence[Check], out: Path) -> dict[Check, Path]:
    return {check: out / str(number) if len(checks) > 1 else out for number, check in enumerate(checks, 1)}
