"""What all steps share: talking to the runner, running the checks, and reading what they left."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import deque
from importlib.util import find_spec
from pathlib import Path

from rich.text import Text

from sdpa_harness.errors import UsageError, short_line
from sdpa_harness.github.api import Json
from sdpa_harness.report.summary import RunReport
from sdpa_harness.results.baseline import baseline_of_job
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.runs import JOB_BASELINE, REPORT_FILES, RESULTS_FILE, read_run

ERROR_FILE = "error.txt"  # This says why a job has no run.
JOB_FILES = (RESULTS_FILE, JOB_BASELINE, ERROR_FILE)


def event() -> Json:
    payload: Json = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    return payload


def temporary(name: str) -> Path:
    return Path(os.environ["RUNNER_TEMP"], name)


def run_url(run_id: int | str) -> str:
    return f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/actions/runs/{run_id}"


def workflow_name(path: str) -> str:
    """Returns `pr` for `.github/workflows/pr.yml@ref`, with only characters that need no escaping."""
    return plain_name(Path(path.partition("@")[0]).stem)


def plain_name(text: str) -> str:
    return re.sub("[^A-Za-z0-9._]+", "-", text)[:100]


def annotate(level: str, message: str) -> None:
    print(f"::{level}::{short_line(message).replace('%', '%25')}", flush=True)


def set_output(name: str, value: object) -> None:
    _append("GITHUB_OUTPUT", f"{name}={value}")


def summarize(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8", errors="backslashreplace") as file:
        print(text, file=file)


def run_checks(typed: str, options: list[str], folder: Path) -> int:
    """Runs `sdpa-harness run` and returns its exit code. If it leaves no report, the folder says why."""
    if not find_spec("torch"):
        raise leave_error(folder, "the job's python3 has no torch; install it in an earlier step")
    try:
        words = [*shlex.split(typed), *options, f"--out={folder}"]
    except ValueError as error:
        raise leave_error(folder, f"`args` cannot be split into words: {error}") from None
    command, last_lines = [sys.executable, "-m", "sdpa_harness", "run", *words], deque[str](maxlen=200)
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", errors="replace") as process:
        for line in process.stderr or ():
            sys.stderr.write(line)
            last_lines.append(line)
    if (folder / REPORT_FILES["markdown"]).exists():
        return process.returncode
    if process.returncode < 0:
        raise leave_error(folder, f"the run was killed by signal {-process.returncode}")
    raise leave_error(folder, _cause("".join(last_lines)) or f"the run ended with exit code {process.returncode}")


def _cause(stderr: str) -> str:
    """Returns the harness's message, the text in typer's box, or else the last line, as of a traceback."""
    text = Text.from_ansi(stderr).plain.strip().replace(f"{os.getcwd()}/", "")
    *before, message = re.split("^sdpa-harness: |^╭─ Error", text, flags=re.MULTILINE)
    if not before:
        return text.rpartition("\n")[2]
    return re.sub("[─│╮╰╯]", "", message)


def leave_error(folder: Path, cause: str) -> UsageError:
    """Stores why the job has no run, and returns the error to raise."""
    write_atomically(folder / ERROR_FILE, [short_line(cause).encode()])
    return UsageError(cause)


def require_run(folder: Path) -> Path:
    if (folder / ERROR_FILE).is_file():
        with (folder / ERROR_FILE).open(encoding="utf-8", errors="replace") as file:
            raise UsageError(file.read(500))
    if not (folder / RESULTS_FILE).is_file():
        raise UsageError("the job ended before its checks began")
    return folder


def read_report(folder: Path) -> RunReport:
    """Judges a run by the baseline beside it. A path in its header is never opened, since a fork may have set it."""
    run = read_run(require_run(folder))
    if not run.header.baseline_file:
        return RunReport(Judgement(run, None))
    if not (folder / JOB_BASELINE).is_file():
        raise UsageError(f"the run lacks its {JOB_BASELINE}")
    return RunReport(Judgement(run, baseline_of_job(folder, run.header)))


def gap(name: str, error: Exception) -> str:
    return f"{name} has no result: {str(error).replace(os.environ['RUNNER_TEMP'] + '/', '')}"
