"""Short ways to make checks, results and runs, and to call the command line in the test's own process.

A test module gets the fixture `cli_here` with `pytest_plugins = ["builders"]`. PYTEST_DONT_REWRITE
"""

import functools
import gc
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from folders import TESTS
from sdpa_cases import Case
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.cli import main
from sdpa_harness.report.summary import RunReport
from sdpa_harness.results.baseline import Baseline, find_baseline, open_for_update
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.migrations import upgrade_result
from sdpa_harness.results.records import Environment, Finding, Result, Run, RunHeader
from sdpa_harness.results.runs import RunRecorder
from sdpa_harness.targets import Target

CASE = "fp32-b1-h1-lq4-lk4-d8"


class Untimed:
    start_call = end_call = allow = staticmethod(lambda *_: None)


def setup_of(check, device="cpu"):
    return Setup.load(check, torch.device(device), Untimed)


def check_here(backend, guard=None, device="cpu", **axes):
    """Runs in the test's own process."""
    return run_check(setup_of(Check(Case.of(**axes), Target.of(backend), guard and Target.of(guard)), device))


def kinds(result):
    return {(finding.kind, finding.tensor) for finding in result.findings}


def make_result(status="pass", case=CASE, backend="cpu", guard=None, kind="mismatch", tensor="out", **fields):
    failing = status in ("fail", "error", "crash", "timeout")
    findings = [Finding(kind, "wrong", tensor=tensor if status == "fail" else None)] if failing else []
    result = Result(case=case, backend=backend, guard=guard, status=status, findings=findings, **fields)
    return upgrade_result(result) if failing else result


make_environment = functools.partial(Environment, platform="cpu-test", device="cpu", torch="2.13.0+cpu")


def store(run, folder):
    RunRecorder(run.header, folder, run.results).finish(complete=run.header.complete)
    return folder


def make_run(*results, complete=True, guards=(), rules=(), **environment):
    header = RunHeader(
        harness="0.1.0",
        environment=make_environment(**environment),
        suite="smoke",
        guards=list(guards),
        complete=complete,
        **dict(rules),
    )
    return Run(header, list(results))


def accept(run, place):
    """Records the run as a baseline, and reads that back."""
    with open_for_update(place, run) as baseline:
        baseline.accept(run)
    return find_baseline(str(place), run.header.environment.platform)


def judge(run, before=None):
    """`before` is a baseline, or the results that one holds."""
    return Judgement(run, Baseline(Path("old"), make_run(*before)) if isinstance(before, list) else before)


def review(run, before=None):
    return RunReport(judge(run, before))


@pytest.fixture
def cli_here(tmp_path, monkeypatch, capsys):
    """Like `cli`, but calls `main` in this process. Only the workers of a run are other processes."""
    shutil.copy(TESTS / "sample_kernels.py", tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGALRM)}

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["sdpa-harness", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return subprocess.CompletedProcess(words, stopped.value.code or 0, *capsys.readouterr())

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
