"""Puts a diagnosis into words, for the terminal and as a bug report.

Diagnoses several failures, each into a folder with its bug report.
"""

import shlex
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from sdpa_cases.kinds import ModelProblem
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.diagnose.describe import describe
from sdpa_harness.diagnose.diagnosis import CAPTURE, Diagnosis, diagnose
from sdpa_harness.diagnose.repro import SCRIPT
from sdpa_harness.diagnose.script import VALUES_FILE
from sdpa_harness.report.causes import dim_names, failure_label, where
from sdpa_harness.report.formats import FILTERS
from sdpa_harness.report.grouping import group_results
from sdpa_harness.report.sections import Item
from sdpa_harness.report.templates import render
from sdpa_harness.results.failures import main_finding
from sdpa_harness.results.files import blaming, write_atomically
from sdpa_harness.results.records import FAILURES, Environment, Finding, Result, RunHeader, case_of
from sdpa_harness.results.runs import foreign_file, require_ours
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker
from sdpa_harness.workers.pool import spread

_TILES = (16, 32, 64, 128, 256, 512)


def facts(diagnosis: Diagnosis) -> dict[str, str]:
    original, (failures, attempts) = diagnosis.original, diagnosis.rate
    if not failures:
        unexecuted = original.reason and f"{original.status}: {original.reason}"
        passes = f"0 of {attempts} attempts fail; if it has failed before, it is flaky"
        return {"not run": unexecuted} if unexecuted else {"no failure": passes}
    finding, smallest = main_finding(original), diagnosis.smallest
    others = (f"{name}: {words}" for name, words in diagnosis.other_backends.items())
    found = {
        "what": f"in {finding.module}: {finding.message}" if finding.module else finding.message,
        "flaky": f"{failures} of {attempts} attempts fail" if failures < attempts else None,
        "known issue": original.known,
        "smallest case": smallest.case if smallest else "none: no single call of the model fails by itself",
        "trigger": diagnosis.trigger and f"{diagnosis.trigger} ({diagnosis.trigger.experiments} experiments)",
        "where": where(finding).removeprefix("where ") + _last_tile(finding) if finding.where else None,
        "fits": diagnosis.explanation,
        "mended by": smallest and (", ".join(diagnosis.mending_guards) or "no built-in guard"),
        "other backends": "; ".join(others),
        "out of time": diagnosis.out_of_time and "the case may shrink further, and a trigger may lack conditions",
    }
    return {label: text for label, text in found.items() if text}


def _last_tile(finding: Finding) -> str:
    for name, size, first in zip(dim_names(finding), finding.shape or (), finding.first or (), strict=False):
        tiles = [tile for tile in _TILES if size > tile and first == (size - 1) // tile * tile]
        if name in ("rows", "keys") and tiles:
            return f"; only the last tile of {tiles[-1]} {name}"
    return ""


def item(diagnosis: Diagnosis, folder: Path, header: RunHeader) -> Item:
    lines = [f"{label}: {text}" for label, text in facts(diagnosis).items()]
    if diagnosis.smallest:
        has_values = any(call.problem.is_captured for call in case_of(diagnosis.smallest.case).calls())
        smallest = replace(diagnosis.smallest, captured="asked" if has_values else None)
        known_issues = ["none"] if smallest.known else header.known_issues  # The rerun is to show the failure.
        lines.append(
            f"rerun: {replace(header, suite=str(folder / CAPTURE), known_issues=known_issues).command(smallest)}"
        )
    if script := diagnosis.reproduction:
        lines.append(f"reproduction: python {shlex.quote(str(folder / SCRIPT))}, which ends in: {script.output}")
    elif diagnosis.rate[0]:
        lines.append("reproduction: none; no script that was tried showed the fault")
    check = diagnosis.check
    return Item(f"{check.backend.name}{f' with {check.guard.name}' if check.guard else ''} on {check.case.id}", lines)


def bug_report(diagnosis: Diagnosis, environment: Environment) -> str:
    script = diagnosis.reproduction
    case = script.case if script else case_of((diagnosis.smallest or diagnosis.original).case)
    return render(
        "bug_report.md.jinja",
        FILTERS,
        Path(__file__).parent,
        check=diagnosis.check,
        symptom=failure_label(replace(diagnosis.original, known=None)),
        facts=facts(diagnosis),
        script=script,
        tensors=describe(case),
        environment={"device": environment.device, **environment.facts},
    )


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
