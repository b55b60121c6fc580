"""Spreads checks over workers."""

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

from sdpa_harness.results.records import Result
from sdpa_harness.runner.messages import Check
from sdpa_harness.runner.worker import Worker


def by_problem(checks: Sequence[Check]) -> list[list[Check]]:
    """Checks that share a reference, and so belong on one worker."""
    return [list(group) for _, group in itertools.groupby(checks, key=lambda check: check.case.problem)]


def run_checks(
    checks: Sequence[Check], workers: Sequence[Worker], run: Callable[[Worker, Check], Result | None]
) -> Generator[Result, None, None]:
    """Yield what `run` gives for each check, as it arrives. Stopping early leaves the workers fit only to be closed."""
    crowded_out = [check for check in checks if check.case.problem.huge]  # each wants all of the memory

    def run_beside_others(worker: Worker, check: Check) -> Result | None:
        result = run(worker, check)
        if result and result.status == "out_of_memory" and len(workers) > 1:
            crowded_out.append(check)
            return None
        return result

    yield from _spread(
        by_problem([check for check in checks if not check.case.problem.huge]), workers, run_beside_others
    )
    if crowded_out:
        for worker in workers:
            worker.retire_process()
        yield from _spread([crowded_out], workers[:1], run)


def _spread(
    groups: list[list[Check]], workers: Sequence[Worker], run: Callable[[Worker, Check], Result | None]
) -> Iterator[Result]:
    pending = iter(groups)
    arrivals: queue.SimpleQueue[Result | Exception | None] = queue.SimpleQueue()

    def drive(worker: Worker) -> None:
        try:
            for group in pending:
                for check in group:
                    if (result := run(worker, check)) is not None:
                        arrivals.put(result)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threads = [threading.Thread(target=drive, args=(worker,), daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while (arrival := arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    except BaseException:
        for worker in workers:
            worker.interrupt()
        raise
    finally:
        for thread in threads:
            thread.join()
