"""For half of a run's problems: counts each check's kernel calls, and times those, the reference and the budget."""

import itertools
import json
import sys
import time
from collections import Counter
from pathlib import Path

import bare_calls
import torch

from sdpa_cases.operands.values import values
from sdpa_harness.checks.calls import Caller
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.checks.setup import Setup
from sdpa_harness.oracle.budget import expect
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.oracle.torch_math import math_outputs
from sdpa_harness.results.records import case_of
from sdpa_harness.results.run_file import read_run

CPU = torch.device("cpu")
counts, seconds = Counter(), Counter()
uncounted = Caller.answer


class Untimed:
    start_call = end_call = allow = staticmethod(lambda *_: None)


def counted(caller, into=None, *, backward=True, interleave=False, **options):
    backward = backward and bool(caller.problem.grads)
    counts.update(forwards=1 + (backward and interleave), backwards=backward)
    return uncounted(caller, into, backward=backward, interleave=interleave, **options)


def clocked(name, function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    seconds[name] += time.perf_counter() - start


def count_calls(result):
    case = case_of(result.case)
    counts.clear()
    check = Check(case, Target(result.backend), result.guard and Target(result.guard))
    run_check(Setup.load(check, CPU, Untimed))
    return case.id, result.backend, result.guard, counts["forwards"], counts["backwards"]


if __name__ == "__main__":
    Caller.answer, half = counted, int(sys.argv[2])
    by_problem = {}
    for result in read_run(Path(sys.argv[1])).results:
        problem = case_of(result.case).problem
        if result.status in ("pass", "fail") and problem.invalid == "none":
            by_problem.setdefault(problem, []).append(result)
    # Counted in a pass of their own, so that the timed calls find no kernel's caches warm.
    calls = {problem: list(map(count_calls, by_problem[problem])) for problem in list(by_problem)[half::2]}
    for problem, made in calls.items():
        values(problem)
        if not problem.is_empty:
            clocked("references", math_outputs, problem, CPU)
            clocked(
                "budgets", expect, Operands(problem, CPU), Interpretation(Conventions())
            )  # which includes a reference
        for case_id, *how in made:
            clocked("kernels", bare_calls.call, problem, case_of(case_id).inputs(), *how)
    Path(f"floor{half}.json").write_text(json.dumps({**seconds, "calls": list(itertools.chain(*calls.values()))}))
