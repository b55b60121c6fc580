"""Runs the loop inside a worker, which answers each request with one reply."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from sdpa_harness.errors import HarnessError, HarnessFault
from sdpa_harness.workers.clock import Clock
from sdpa_harness.workers.messages import Request, Surroundings


class Channel:
    """How a worker keeps its parent informed while it answers a request that has several parts."""

    def __init__(self, clock: Clock, spool_fd: int) -> None:
        self.clock, self.surroundings = clock, Surroundings()
        self._spool, self._log = spool_fd, os.dup(sys.stderr.fileno())

    def begin_part(self) -> None:
        self.clock.reset()
        os.ftruncate(self._log, 0)
        self.surroundings.enter_folder()  # The last part may have left it.

    def put(self, line: bytes) -> None:
        """Spools a line, which the parent reads after the reply or after the worker's death."""
        os.write(self._spool, line)


Handler = Callable[[Request[Any], Channel], object]


def serve(connection: Connection, channel: Channel, handler: Handler) -> None:
    with contextlib.suppress(EOFError):
        while True:
            surroundings, request = connection.recv()
            try:
                if surroundings:
                    surroundings.adopt(channel.surroundings)
                    channel.surroundings = surroundings
                channel.begin_part()
                reply = handler(request, channel)
            except HarnessError as error:
                reply = error
            except Exception:
                reply = HarnessFault(traceback.format_exc())
            connection.send(reply)
