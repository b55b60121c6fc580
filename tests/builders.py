"""Short ways to make checks, results and runs."""

import functools

import torch

from sdpa_cases import Case
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.checks.setup import Setup
from sdpa_harness.results.records import Environment, Finding, Result, Run, RunHeader
from sdpa_harness.results.run_file import RunRecorder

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
    return Result(case=case, backend=backend, guard=guard, status=status, findings=findings, **fields)


make_environment = functools.partial(Environment, platform="cpu-test", device="cpu", torch="2.13.0+cpu")


def store(run, folder):
    RunRecorder(run.header, folder, run.results).finish(complete=run.header.complete)
    return folder


def make_run(*results, complete=True, guards=(), **environment):
    header = RunHeader(
        harness="0.1.0",
        environment=make_environment(**environment),
        suite="smoke",
        guards=list(guards),
        complete=complete,
    )
    return Run(header, list(results))
