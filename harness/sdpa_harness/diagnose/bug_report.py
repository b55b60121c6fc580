"""Formats the diagnosis of a failure as text, for the terminal and as a Markdown bug report."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from sdpa_harness.diagnose.describe import describe
from sdpa_harness.diagnose.diagnosis import CAPTURE, Diagnosis
from sdpa_harness.diagnose.repro import SCRIPT
from sdpa_harness.report.causes import describe_location, dim_names, failure_label
from sdpa_harness.report.sections import Item
from sdpa_harness.report.templates import FILTERS, render
from sdpa_harness.results.failures import main_finding
from sdpa_harness.results.records import Environment, Finding, RunHeader, case_of

_TILE_SIZES = (16, 32, 64, 128, 256, 512)


def facts(diagnosis: Diagnosis) -> dict[str, str]:
    """Returns what is known of the failure, as a text for each label."""
    original, smallest, trigger = diagnosis.original, diagnosis.smallest, diagnosis.trigger
    failures, attempts = diagnosis.rate
    if not failures and original.reason:
        return {"not run": f"{original.status}: {original.reason}"}
    if not failures:
        return {"no failure": f"0 of {attempts} attempts fail; if it has failed before, it is flaky"}
    finding = main_finding(original)
    texts = {
        "what": f"in {finding.module}: {finding.message}" if finding.module else finding.message,
        "flaky": f"{failures} of {attempts} attempts fail" if failures < attempts else None,
        "known issue": original.known,
        "smallest case": smallest.case if smallest else "none: no single call of the model fails by itself",
        "trigger": f"{trigger} ({trigger.experiments} experiments)" if trigger else None,
        "where": describe_location(finding).removeprefix("where ") + _last_tile(finding) if finding.where else None,
        "fits": diagnosis.explanation,
        "fixed by": (", ".join(diagnosis.fixing_guards) or "no built-in guard") if smallest else None,
        "other backends": "; ".join(f"{name}: {words}" for name, words in diagnosis.other_backends.items()),
    }
    if diagnosis.out_of_time:
        texts["out of time"] = "the case may shrink further, and a trigger may lack conditions"
    return {label: text for label, text in texts.items() if text}


def _last_tile(finding: Finding) -> str:
    """Returns a remark if the wrong elements begin at the last tile of rows or keys, and otherwise nothing."""
    for name, size, first in zip(dim_names(finding), finding.shape or (), finding.first or (), strict=False):
        tiles = [tile for tile in _TILE_SIZES if size > tile and first == (size - 1) // tile * tile]
        if name in ("rows", "keys") and tiles:
            return f"; only the last tile of {tiles[-1]} {name}"
    return ""


def terminal_item(diagnosis: Diagnosis, folder: Path, header: RunHeader) -> Item:
    lines = [f"{label}: {text}" for label, text in facts(diagnosis).items()]
    if diagnosis.smallest:
        has_values = any(call.problem.is_captured for call in case_of(diagnosis.smallest.case).calls())
        smallest = replace(diagnosis.smallest, captured="asked" if has_values else None)
        known_issues = header.known_issues
        if smallest.known or diagnosis.original.known:
            known_issues = ["none"]  # The rerun must report the failure.
        header = replace(header, suite=str(folder / CAPTURE), known_issues=known_issues)
        lines.append(f"rerun: {header.command(smallest)}")
    if script := diagnosis.reproduction:
        lines.append(f"reproduction: python {shlex.quote(str(folder / SCRIPT))}, which ends in: {script.output}")
    elif diagnosis.rate[0]:
        lines.append("reproduction: none; no script that was tried showed the fault")
    check = diagnosis.check
    return Item(f"{check.backend.name}{f' with {check.guard.name}' if check.guard else ''} on {check.case.id}", lines)


def markdown(diagnosis: Diagnosis, environment: Environment) -> str:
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
