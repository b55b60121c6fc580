"""Tells the program's errors from ours. Python runs a signal handler in whatever frame is active, and often in ours."""

import contextlib
import functools
import inspect
import itertools
import signal
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any


def raise_if_programs(error: Exception) -> None:
    """Raises the error again if a signal handler has raised it, as when a job is preempted or times out."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A handler may have uninstalled itself. It is then known by its argument, which is the frame that it interrupted.
    if any(frame.f_code in handlers or _has_argument(frame, caller) for caller, frame in itertools.pairwise(frames)):
        raise error


@contextlib.contextmanager
def suppressing_ours(kind: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise_if_programs(error)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _has_argument(frame: FrameType, value: object) -> bool:
    names, rest, _, variables = inspect.getargvalues(frame)
    others = variables.get(rest or "")
    return any(each is value for each in (*map(variables.get, names), *(others if isinstance(others, tuple) else ())))
