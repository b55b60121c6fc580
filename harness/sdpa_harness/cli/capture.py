"""Implements `capture`, which runs a program and records its SDPA calls."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sdpa_cases
from sdpa_cases import captured
from sdpa_harness.capturing import files, replays, summary
from sdpa_harness.capturing.counts import counting
from sdpa_harness.capturing.settings import Settings
from sdpa_harness.errors import UsageError
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.files import blaming
from sdpa_harness.results.judge import Outcome

_STARTUP = Path(files.__file__).with_name("startup")


def capture(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as python my_script.py.")],
    out: Annotated[Path, Option(metavar="FILE", help="The capture to write.")] = files.DEFAULT_PATH,
    values: Annotated[bool, Option("--values", help="Store the real tensors too, in a folder beside it.")] = False,
    check: Annotated[bool, Option("--check", help="Judge each call, and stop at the first wrong one.")] = False,
    keep_going: Annotated[bool, Option("--keep-going", help="Go on after a wrong call, and sum up by layer.")] = False,
    sample: Annotated[
        int, Option(metavar="N", min=1, help="Take each new form of call, and then one in N of each layer's calls.")
    ] = 1,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="Send SDPA calls to this backend, wherever it takes them.")
    ] = None,
) -> None:
    settings = Settings(values, check, keep_going, sample, backend)
    if backend:
        from sdpa_harness.capturing.hooks.forced_backend import backend_to_force  # It imports torch.

        backend_to_force(backend)
    with files.writing(out) as draft:
        with counting(draft.path) as counts:
            status = _run(command, _environment(draft.path, counts.folder, settings))
        # A program that was killed may lack most of its calls. A shell reports that as 128 plus the signal.
        draft.stays_apart = not 0 <= status <= 128 and draft.path != out.resolve()
        try:
            lines = list(captured.open_capture(draft.path).lines.values())
        except sdpa_cases.CaseError as error:
            raise UsageError(str(error)) from None
    path = out.with_name(draft.path.name) if draft.stays_apart else out
    wrong = next((line for line in lines if line.wrong), None)
    sections = summary.sections(lines, replays.advice(wrong, path) if wrong else [])
    if not wrong and any(line.case for line in lines):
        sections.append(Section("Replay", items=[Item(shlex.join(["sdpa-harness", "run", "--suite", str(path)]))]))
    outcome = _outcome(lines, status, settings)
    print_summary(Summary(outcome, [], sections), plain_console())
    raise typer.Exit(outcome.exit_code)


def _environment(path: Path, counts: Path, settings: Settings) -> dict[str, str]:
    """Returns the variables that make each Python process of the program record its calls."""
    roots = [str(Path(sdpa_cases.__file__).parents[1]), str(_STARTUP.parents[2])]
    roots += [os.getcwd()] if ":" in (settings.backend or "") else []
    handed = json.dumps({"path": str(path), "counts": str(counts), "roots": roots, **vars(settings)})
    search = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": search, "SDPA_HARNESS_CAPTURE": handed}


def _run(command: list[str], environ: dict[str, str]) -> int:
    with blaming(f"cannot run {command[0]}"):
        program = subprocess.Popen(command, env=environ)
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the program too, which decides.
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    return program.wait()


def _outcome(lines: list[captured.Line], status: int, settings: Settings) -> Outcome:
    counts, is_recorded = summary.Counts(lines), any(line.case for line in lines)
    ending = f"died of signal {-status}" if status < 0 else f"exited with {status}"
    gaps = {
        f"the program {ending}" + ("; its calls up to then are kept" if is_recorded else ""): status,
        "no attention call was seen; transformers' eager attention makes none": not counts.seen,
        "no call could be recorded": not is_recorded,
        "no call could be judged": settings.check and not counts.judged,
        f"{settings.backend} took no call": settings.backend and not counts.kernels[settings.backend],
    }
    # A wrong call ends the program on purpose.
    found = [gap for gap, holds in gaps.items() if holds and not counts.failed]
    outcome = Outcome.of(gaps=found, wrong="a call is wrong" if counts.failed else None, otherwise="")
    return Outcome(outcome.exit_code, "; ".join(filter(None, [outcome.verdict, str(counts)])))
