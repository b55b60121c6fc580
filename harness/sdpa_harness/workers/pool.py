"""Spreads jobs over workers."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

from sdpa_harness.workers.process import WorkerProcess

Job = TypeVar("Job")
Answer = TypeVar("Answer")
Worker = TypeVar("Worker", bound=WorkerProcess)


def spread(
    pending: Iterator[Job], workers: Sequence[Worker], work: Callable[[Worker, Job], Iterable[Answer]]
) -> Generator[Answer, None, None]:
    """Gives each worker the next job when it is free, and yields their answers as they arrive."""
    arrivals: queue.SimpleQueue[Answer | Exception | None] = queue.SimpleQueue()

    def drive(worker: Worker) -> None:
        try:
            for job in pending:
                for answer in work(worker, job):
                    arrivals.put(answer)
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
