"""Spreads checks over workers."""

import itertools
import queue
import threading
from collections.abc import Generator, Sequence

from sdpa_harness.results.records import Result
from sdpa_harness.runner.messages import Check
from sdpa_harness.runner.worker import Worker


def by_problem(checks: Sequence[Check]) -> list[list[Check]]:
    """Checks that share a reference, and so belong on one worker."""
    return [list(group) for _, group in itertools.groupby(checks, key=lambda check: check.case.problem)]


def run_checks(checks: Sequence[Check], workers: Sequence[Worker]) -> Generator[Result, None, None]:
    """Yield results as they arrive. Stopping early leaves the workers fit only to be closed."""
    groups = iter(by_problem(checks))
    arrivals: queue.SimpleQueue[Result | Exception | None] = queue.SimpleQueue()
    crowded_out: list[Check] = []

    def drive(worker: Worker) -> None:
        try:
            for group in groups:
                for check in group:
                    result = worker.run(check)
                    if result.status == "out_of_memory" and len(workers) > 1:
                        crowded_out.append(check)
                    else:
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

    if crowded_out:
        for worker in workers:
            worker.retire_process()
        yield from map(workers[0].run, crowded_out)
