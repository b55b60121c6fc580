"""Implements `capture`, which runs a program, records its attention calls and reports on them."""

import shlex
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sdpa_cases
from sdpa_cases.captured import Line
from sdpa_harness.capturing import files
from sdpa_harness.capturing.program import run_program
from sdpa_harness.capturing.recording import validated_options
from sdpa_harness.errors import relative_path
from sdpa_harness.report.causes import format_modules
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.captures import Totals, judge_capture, wrong_layers

_MAX_LISTED = 20


def capture(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as python my_script.py.")],
    out: Annotated[Path, Option(metavar="FILE", help="The capture to write.")] = files.DEFAULT_PATH,
    values: Annotated[bool, Option("--values", help="Store the real tensors too, in a folder beside it.")] = False,
    check: Annotated[bool, Option("--check", help="Judge each call, and stop at the first wrong one.")] = False,
    keep_going: Annotated[bool, Option("--keep-going", help="Go on after a wrong call, and sum up by layer.")] = False,
    sample: Annotated[
        int, Option(metavar="N", min=1, help="Record each new shape and layout, then one in N of each layer's calls.")
    ] = 1,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="Send SDPA calls to this backend, wherever it supports them.")
    ] = None,
) -> None:
    options = validated_options(values, check, keep_going, sample, backend)
    with files.writing(out) as (draft, lines):
        stop = run_program(command, draft, options)
        draft.has_ended_well = not stop
    sections = _sections(lines, out if draft.path == out.resolve() else Path(relative_path(str(draft.path))))
    outcome = judge_capture(lines, check, backend, stop=stop, loss=draft.loss)
    print_summary(Summary(outcome, [], sections), plain_console())
    raise typer.Exit(outcome.exit_code)


def _sections(lines: list[Line], path: Path) -> list[Section]:
    kernels = [(kernel, f"{calls:,}") for kernel, calls in Totals(lines).kernels.most_common()]
    layer_columns = ("layer", "wrong", "judged", "first finding")
    sections = [
        Section("Distinct calls", items=_items_with_modules(lines, "case")),
        Section("Kernels", ("kernel", "calls"), kernels),
        Section("Notes", items=_items_with_modules(lines, "note")),
        Section("Layers with wrong calls", layer_columns, wrong_layers(lines), urgent=True),
    ]
    if wrong := next((line for line in lines if line.wrong), None):
        item = Item(f"in {wrong.module}: {wrong.case}", [*wrong.wrong, *_replay_advice(wrong, path)])
        sections.append(Section("The first wrong call", items=[item], urgent=True))
    elif any(line.case for line in lines):
        sections.append(Section("Replay", items=[Item(shlex.join(["sdpa-harness", "run", "--suite", str(path)]))]))
    return [section for section in sections if section.items or section.rows]


def _items_with_modules(lines: list[Line], field: str) -> list[Item]:
    """Lists each distinct value of a field, with the modules whose lines have it."""
    modules = defaultdict[str, list[str]](list)
    for line in lines:
        if text := getattr(line, field):
            modules[text].append(line.module)
    items = [Item(text, [format_modules(names)] if any(names) else []) for text, names in modules.items()]
    if len(items) > _MAX_LISTED:
        items[_MAX_LISTED:] = [Item(f"and {len(items) - _MAX_LISTED:,} more")]
    return items


def _replay_advice(wrong: Line, path: Path) -> list[str]:
    """Finds a command that shows a wrong call again. Each command is run before it is offered."""
    if not (wrong.case and wrong.backend):
        return []

    def failing_replay(*selection: str) -> str | None:
        words = ["run", "--suite", str(path), "--backend", wrong.backend, "--guard", "none", *selection]
        done = subprocess.run([sys.executable, "-m", "sdpa_harness", *words], capture_output=True)
        return f"replay: {shlex.join(['sdpa-harness', *words])}" if done.returncode == 1 else None

    if replay := failing_replay("--values", "generated", "--case", wrong.case):
        return [replay]
    if not wrong.data:
        return ["no replay with generated values shows it; to try the real values, capture again with --values"]
    case = sdpa_cases.Case.from_id(wrong.case)
    with_real_values = replace(case, problem=replace(case.problem, data=wrong.data, dropout=0.0))
    if replay := failing_replay("--case", with_real_values.id):
        return ["it shows only with the real values", replay]
    return ["no replay shows it, even with the real values; look at what the program patches, sets or calls before it"]
