"""The floor of a run: the kernel calls that it really makes, and one reference with its budget for each problem.

`floor.py count RUN HALF` counts the calls for half of the run's problems. `floor.py time HALF` then makes them with
nothing around them, and prints the seconds. It is another process, so that no kernel finds its caches warm.
"""

import contextlib
import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.fx.experimental.symbolic_shapes  # Autograd would import it in the first timed call.
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases.values import values
from sdpa_harness.backends import SdpaBackend
from sdpa_harness.checks.calls import Caller, Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.guards import BUILT_IN
from sdpa_harness.oracle.budget import expect
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.results.records import case_of
from sdpa_harness.results.runs import read_run
from sdpa_harness.targets import Target

CPU = torch.device("cpu")
FLAGS = {"math": SDPBackend.MATH, "cpu": SDPBackend.FLASH_ATTENTION}


class Untimed:
    start_call = end_call = allow = staticmethod(lambda *_: None)


def count(run, half):
    """Returns, for each problem, its checks with their numbers of forwards and backwards."""
    counts, plain_run, plain_backward = Counter(), SdpaBackend.run, Caller.backward

    def counted_run(backend, problem, inputs, guard, result, *, interleave):
        has_backward = inputs.grad_out is not None
        counts.update(forwards=1 + (has_backward and interleave), backwards=has_backward)
        plain_run(backend, problem, inputs, guard, result, interleave=interleave)

    def counted_backward(*arguments, **options):
        counts.update(backwards=1)
        return plain_backward(*arguments, **options)

    def calls_of(result):
        counts.clear()
        check = Check(case_of(result.case), Target(result.backend), result.guard and Target(result.guard))
        run_check(Setup.load(check, CPU, Untimed))
        return *result.key, counts["forwards"], counts["backwards"]

    SdpaBackend.run, Caller.backward, by_problem = counted_run, counted_backward, {}
    for result in read_run(run).results:
        problem = case_of(result.case).problem
        # A check that is declined in training can still fail in inference. It then names no kernel.
        if result.status in ("pass", "fail") and problem.invalid == "none" and (result.kernel or problem.is_empty):
            by_problem.setdefault(problem, []).append(result)
    return [list(map(calls_of, results)) for results in list(by_problem.values())[half::2]]


def bare_calls(problem, inputs, backend, guard, forwards, backwards):
    attention = BUILT_IN[guard](F.scaled_dot_product_attention) if guard else F.scaled_dot_product_attention
    forced = sdpa_kernel(FLAGS[backend]) if backend in FLAGS else contextlib.nullcontext()
    with forced, save_on_cpu(pin_memory=True) if problem.autograd == "save_on_cpu" else contextlib.nullcontext():
        for number in range(forwards):
            out = attention(inputs.q, inputs.k, inputs.v, **inputs.options)
            if number < backwards:
                torch.autograd.grad(out, list(inputs.leaves.values()), inputs.grad_out, allow_unused=True)


def seconds_for(problems):
    seconds = Counter()

    def clocked(name, function, *arguments):
        start = time.perf_counter()
        function(*arguments)
        seconds[name] += time.perf_counter() - start

    for checks in problems:
        problem = case_of(checks[0][0]).problem
        values(problem)
        if not problem.is_empty:
            clocked("references", expect, Operands(problem, CPU), Interpretation(Conventions()))
        for case_id, *how in checks:
            clocked("calls", bare_calls, problem, case_of(case_id).inputs(), *how)
    return seconds


if __name__ == "__main__":
    calls = Path(f"calls{sys.argv[-1]}.json")
    if sys.argv[1] == "count":
        calls.write_text(json.dumps(count(Path(sys.argv[2]), int(sys.argv[3]))))
    else:
        print(json.dumps(seconds_for(json.loads(calls.read_text()))))
