"""For half of a run's problems: counts each check's kernel calls, and times those, the reference and the budget."""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import bare_calls
import torch

from sdpa_cases.values import values
from sdpa_harness.backends import SdpaBackend
from sdpa_harness.checks import dense
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.oracle.budget import expect
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.results.records import case_of
from sdpa_harness.results.runs import read_run
from sdpa_harness.targets import Target

CPU = torch.device("cpu")
counts, seconds = Counter(), Counter()
uncounted = SdpaBackend.run


class Untimed:
    start_call = end_call = allow = staticmethod(lambda *_: None)


def counted(backend, problem, inputs, guard, answer, *, interleave):
    backward = inputs.grad_out is not None
    counts.update(forwards=1 + (backward and interleave), backwards=backward)
    uncounted(backend, problem, inputs, guard, answer, interleave=interleave)


def clocked(name, function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    seconds[name] += time.perf_counter() - start


def count_calls(result):
    case = case_of(result.case)
    counts.clear()
    check = Check(case, Target(result.backend), result.guard and Target(result.guard))
    run_check(Setup.load(check, CPU, Untimed))
    return case, result.backend, result.guard, counts["forwards"], counts["backwards"]


if __name__ == "__main__":
    SdpaBackend.run, half = counted, int(sys.argv[2])
    by_problem = {}
    for result in read_run(Path(sys.argv[1])).results:
        problem = case_of(result.case).problem
        # A check that is declined in training can still fail in inference. It then names no kernel.
        if result.status in ("pass", "fail") and problem.invalid == "none" and (result.kernel or problem.is_empty):
            by_problem.setdefault(problem, []).append(result)
    # The calls are counted in passes of their own, so that the timed calls find no kernel's caches warm.
    problems, calls = list(by_problem)[half::2], {}
    calls["calls made"] = {problem: list(map(count_calls, by_problem[problem])) for problem in problems}
    dense.find_duplicate = lambda *_: None
    calls["all calls"] = {problem: list(map(count_calls, by_problem[problem])) for problem in problems}
    for name, by_check in calls.items():
        for problem, made in by_check.items():
            values(problem)
            if not problem.is_empty and name == "all calls":
                clocked("budgets", expect, Operands(problem, CPU), Interpretation(Conventions()))
            for case, *how in made:
                clocked(name, bare_calls.call, problem, case.inputs(), *how)
    Path(f"floor{half}.json").write_text(json.dumps(seconds))
