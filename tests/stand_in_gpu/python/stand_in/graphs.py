"""CUDA graphs. A capture records the kernels' work without doing it, and a replay does it on the same memory."""

import contextlib

from stand_in import device

_capturing = []  # A backward runs in another thread, so this belongs to the whole process.


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        device.check_launch()
        with device.below_dispatch_modes():
            for work in self.work:
                work()


@contextlib.contextmanager
def capture(graph, **options):
    _capturing.append(graph)
    device.capturing.value = True
    try:
        yield
    finally:
        _capturing.pop()
        device.capturing.value = False


def is_capturing():
    return bool(_capturing)


def launch(work):
    if _capturing:
        _capturing[-1].work.append(work)
    else:
        work()
