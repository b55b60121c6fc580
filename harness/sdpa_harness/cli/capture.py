"""Implements `capture`, which runs a program and records its SDPA calls."""

import json
import os
import shlex
import signal
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sdpa_cases
from sdpa_cases import captured
from sdpa_harness.capturing import files
from sdpa_harness.errors import UsageError
from sdpa_harness.report.examples import some_modules
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.files import blaming
from sdpa_harness.results.policy import Outcome

_STARTUP = Path(files.__file__).with_name("startup")
_MAX_LISTED = 20
_WHY_NONE = (
    "transformers needs attn_implementation='sdpa', and nn.MultiheadAttention need_weights=False"
    " and, for inference on a CPU, torch.backends.mha.set_fastpath_enabled(False)"
)


def capture(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as python my_script.py.")],
    out: Annotated[Path, Option(metavar="FILE", help="The capture to write.")] = files.DEFAULT_PATH,
    values: Annotated[bool, Option("--values", help="Store the real tensors too, in a folder beside it.")] = False,
    check: Annotated[bool, Option("--check", help="Judge each call, and stop at the first wrong one.")] = False,
) -> None:
    with files.replacing(out) as draft:
        path = draft.path
        roots = [str(Path(sdpa_cases.__file__).parents[1]), str(_STARTUP.parents[2])]
        settings = json.dumps({"path": str(path), "values": values, "check": check, "roots": roots})
        search = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        status = _run(command, {**os.environ, "PYTHONPATH": search, "SDPA_HARNESS_CAPTURE": settings})
        # A program that was killed may lack most of its calls. A shell reports that as 128 plus the signal.
        draft.stays_apart = not 0 <= status <= 128 and path != out.resolve()
        try:
            lines = list(captured.open_capture(path).lines.values())
        except sdpa_cases.CaseError as error:
            raise UsageError(str(error)) from None
    summary = _summary(lines, out.with_name(path.name) if draft.stays_apart else out, status, check)
    print_summary(summary, plain_console())
    raise typer.Exit(summary.outcome.exit_code)


def _run(command: list[str], environ: dict[str, str]) -> int:
    with blaming(f"cannot run {command[0]}"):
        program = subprocess.Popen(command, env=environ)
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the program too, which decides.
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    return program.wait()


def _summary(lines: list[captured.Line], path: Path, status: int, check: bool) -> Summary:
    cases, notes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for line in lines:
        for found, text in ((cases, line.case), (notes, line.note)):
            if text:
                found[text].append(line.module)
    wrong = [Item(f"in {line.module}: {line.case}", line.wrong) for line in lines if line.wrong][:1]
    sections = [
        Section("Distinct calls", items=_items(cases)),
        Section("Notes", items=_items(notes)),
        Section("The first wrong call", items=wrong, urgent=True),
    ]
    calls, judged = sum(line.calls for line in lines), sum(line.judged for line in lines)
    replay = f"replay: {shlex.join(['sdpa-harness', 'run', '--suite', str(path)])}"
    ending = f"died of signal {-status}" if status < 0 else f"exited with {status}"
    gaps = {
        f"the program {ending}" + ("; its calls up to then are kept" if cases else ""): status,
        f"no SDPA call was recorded; {_WHY_NONE}": not cases,
        "no call could be judged": check and not judged,
    }
    counted = f"calls: {calls:,}; " if calls else ""  # A process that is forked or ends abruptly gives no count.
    right = f"; judged: {'' if calls else 'at least '}{judged:,}, and none is wrong" if check else ""
    left_out = "; the notes name calls that were left out" if any(note.startswith("not ") for note in notes) else ""
    outcome = Outcome.of(
        gaps=[gap for gap, holds in gaps.items() if holds and not wrong],  # A wrong call ends the program on purpose.
        wrong="a call is wrong" if wrong else None,
        otherwise=f"{counted}distinct forwards and backwards: {len(cases):,}{right}{left_out}",
    )
    outcome = Outcome(outcome.exit_code, f"{outcome.verdict}\n{replay}") if cases else outcome
    return Summary(outcome, [], [section for section in sections if section.items])


def _items(modules_of: dict[str, list[str]]) -> list[Item]:
    items = [Item(text, [some_modules(modules)] if any(modules) else []) for text, modules in modules_of.items()]
    more = len(items) - _MAX_LISTED
    return items[:_MAX_LISTED] + ([Item(f"and {more:,} more")] if more > 0 else [])
