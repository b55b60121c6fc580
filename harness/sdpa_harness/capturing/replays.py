"""Finds a command that shows a wrong call again. Each command is run before it is offered."""

import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from sdpa_cases import Case
from sdpa_cases.captured import Line

_WRONG = 1  # This is the exit code of a run that finds something wrong.


def advice(wrong: Line, path: Path) -> list[str]:
    if not (wrong.case and wrong.backend):
        return []
    common = ["run", "--suite", str(path), "--backend", wrong.backend, "--guard", "none"]
    generated = [*common, "--values", "generated", "--case", wrong.case]
    if _fails(generated):
        return [f"replay: {shlex.join(['sdpa-harness', *generated])}"]
    if not wrong.data:
        return ["no replay with generated values shows it; to try the real values, capture again with --values"]
    case = Case.from_id(wrong.case)
    real = [*common, "--case", replace(case, problem=replace(case.problem, data=wrong.data, dropout=0.0)).id]
    if _fails(real):
        return ["it shows only with the real values", f"replay: {shlex.join(['sdpa-harness', *real])}"]
    return ["no replay shows it, even with the real values; look at what the program patches, sets or calls before it"]


def _fails(words: list[str]) -> bool:
    return subprocess.run([sys.executable, "-m", "sdpa_harness", *words], capture_output=True).returncode == _WRONG
