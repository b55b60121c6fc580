"""Spreads jobs over workers."""

import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

from sdpa_harness.errors import DeviceBusy
from sdpa_harness.workers.process import WorkerProcess

Job = TypeVar("Job")
Answer = TypeVar("Answer")
Worker = TypeVar("Worker", bound=WorkerProcess)


def spread(
    pending: Iterator[Job], workers: Sequence[Worker], work: Callable[[Worker, Job], Iterable[Answer]]
) -> Generator[Answer, None, None]:
    """Gives each worker the next job when it is free, and yields their answers as they arrive.

    A worker that cannot open its device drops out and leaves its job to the others. Only the last one's failure counts.
    """
    remaining = list(workers)
    left_over: list[tuple[Job, int]] = []  # Each of these jobs has given so many answers already.

    def drive(worker: Worker, jobs: Iterator[tuple[Job, int]], alone: bool) -> Iterator[Answer]:
        for job, given in jobs:
            try:
                for answer in itertools.islice(work(worker, job), given, None):
                    given += 1
                    yield answer
            except DeviceBusy:
                if alone:
                    raise
                print("a worker cannot open the device, which is held or full; going on with fewer", file=sys.stderr)
                worker.retire_process()
                remaining.remove(worker)
                left_over.append((job, given))
                return

    jobs: Iterator[tuple[Job, int]] = zip(pending, itertools.repeat(0))  # Unlike a generator, threads can share it.
    while True:
        drivers = remaining.copy() or workers[:1]
        yield from _side_by_side([drive(worker, jobs, len(drivers) == 1) for worker in drivers], workers)
        if not left_over:
            return
        jobs = itertools.chain(left_over.copy(), jobs)
        left_over.clear()


def _side_by_side(streams: Sequence[Iterator[Answer]], workers: Sequence[Worker]) -> Generator[Answer, None, None]:
    """Reads each stream in a thread of its own. An exception interrupts the workers."""
    arrivals: queue.SimpleQueue[Answer | Exception | None] = queue.SimpleQueue()

    def read(stream: Iterator[Answer]) -> None:
        try:
            for answer in stream:
                arrivals.put(answer)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threads = [threading.Thread(target=read, args=(stream,), daemon=True) for stream in streams]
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
