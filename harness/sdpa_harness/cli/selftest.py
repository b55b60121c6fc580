"""Implements `selftest`: the harness must pass correct kernels, and fail those with a planted (deliberate) fault."""

import itertools
from contextlib import closing
from typing import Annotated

import typer
from typer import Option

from sdpa_cases.generate import random_cases
from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.option_help import HELP
from sdpa_harness.report.terminal import plain_console, print_summary, progress
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session, usable_cores

_QUICK_HELP = "Run the correct kernels only on the suite smoke, and skip the comparison with others' tolerances."
_RANDOM_HELP = "Look for false alarms on N random cases instead, also on the backends math and cpu."


def selftest(
    quick: Annotated[bool, Option("--quick", help=_QUICK_HELP)] = False,
    random: Annotated[int | None, Option(metavar="N", min=1, max=10**6, help=_RANDOM_HELP)] = None,
    shrink: Annotated[bool, Option("--shrink", help="Shrink each planted fault, and check the cause found.")] = False,
    seed: Annotated[int, Option(metavar="S", help="Seed of the random cases.")] = 0,
    device: Annotated[str | None, Option(metavar="NAME", help=HELP["device"])] = None,
    jobs: Annotated[int | None, Option(metavar="N", min=1, max=256, help="Worker processes. Default: 2.")] = None,
) -> None:
    if [quick, bool(random), shrink].count(True) > 1:
        raise UsageError("give --quick, --random or --shrink, not several")
    request = Request(backends=["math"], guards=["none"], baseline="none", device=device)
    with closing(Session(request, jobs=jobs or min(2, usable_cores()))) as session:
        session.workers()  # Starting the workers now lets them import torch in parallel with this process.
        from sdpa_harness.selftest.scoring import SelfTest, summarize
        from sdpa_harness.selftest.shrinking import shrink_faults

        test, done, environment = SelfTest(session), itertools.count(1), session.plan.header.environment
        if random:
            checks, what = test.plan_random(random_cases(random, seed)), f"{random:,} random cases of seed {seed}"
        elif quick or shrink:
            checks, what = test.plan_suites(quick=True), "the suite pr, quick"
        else:
            checks, what = test.plan_suites(quick=False), "the suite pr"
        context = f"self-test with {what} on {environment.device} ({environment.platform}), torch {environment.torch}"
        try:
            with progress(len(checks)) as show:
                test.run(checks, lambda: show(next(done), len(test.score.false_alarms)))
            summary = summarize(test.score, context, with_faults=not random)
            if shrink and not summary.outcome.exit_code:
                summary = shrink_faults(session, test.score.catches, context)
        except KeyboardInterrupt:
            raise HarnessError("interrupted") from None
    print_summary(summary, plain_console())
    raise typer.Exit(summary.outcome.exit_code)
