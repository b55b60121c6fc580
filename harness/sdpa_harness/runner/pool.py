"""Decides which checks run side by side, and which need the machine to themselves."""

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing

from sdpa_harness.checks.check import Check
from sdpa_harness.results.records import Result
from sdpa_harness.runner.worker import Worker
from sdpa_harness.workers.pool import spread


def by_problem(checks: Sequence[Check]) -> list[list[Check]]:
    """Groups adjacent checks of one problem, which share a reference and so belong on one worker."""
    return [list(group) for _, group in itertools.groupby(checks, key=lambda check: check.case.problem)]


def run_checks(
    checks: Sequence[Check], workers: Sequence[Worker], run: Callable[[Worker, list[Check]], Iterable[Result]]
) -> Generator[Result, None, None]:
    """Yield what `run` gives for each problem, as it arrives. Stopping early leaves the workers fit only to close."""
    by_key = {check.key: check for check in checks}
    crowded_out = [check for check in checks if check.case.problem.needs_much_memory]

    groups = by_problem([check for check in checks if not check.case.problem.needs_much_memory])
    with closing(spread(iter(groups), workers, run)) as results:
        for result in results:
            if result.status == "out_of_memory" and len(workers) > 1:
                crowded_out.append(by_key[result.key])
            else:
                yield result
    if crowded_out:
        for worker in workers:
            worker.retire_process()
        yield from spread(iter([crowded_out]), workers, run)  # It is one job, so one worker has the machine.
