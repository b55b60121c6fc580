"""Workers that cannot open the device leave their jobs to those that can."""

import itertools

import pytest

from sdpa_harness.errors import DeviceBusy
from sdpa_harness.runner.session import map_over_workers


class Worker:
    """It stands for a process on a GPU, which it loses after so many answers."""

    def __init__(self, answers):
        self.answers = answers

    def restart(self):
        pass

    def interrupt(self):
        pass


def work(worker, job):
    for part in range(3):
        if worker.answers == 0:
            raise DeviceBusy("it is full")
        worker.answers -= 1
        yield job, part


@pytest.mark.parametrize("others", [[0], [4], [0, 1, 5], [1, 2, 3, 4]])
def test_every_answer_comes_once(others):
    answers = map_over_workers(iter(range(20)), [*map(Worker, others), Worker(1000)], work)
    assert sorted(answers) == list(itertools.product(range(20), range(3)))


def test_the_error_stands_if_no_worker_can_open_the_device():
    with pytest.raises(DeviceBusy):
        list(map_over_workers(iter(range(20)), [Worker(4), Worker(0), Worker(1)], work))
