"""Gives a parent a handle on a worker process, which sends requests, waits, and replaces the process if it dies."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection

from sdpa_harness.errors import HarnessError, HarnessFault
from sdpa_harness.runner import channel
from sdpa_harness.runner.channel import ParentState, Reply, Request

IMPORT_SECONDS = 180.0
OWN_WORK_SECONDS = 1800.0  # This limits the work between two timed calls.
_TICK = 0.25  # The parent looks at the clock this often, in seconds.

_ENVIRON = {
    # glibc would hand each freed tensor back to the system, and page faults would take much of the time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "OMP_WAIT_POLICY": "passive",  # Spinning threads make small calls ten times slower on a busy machine.
}

# multiprocessing's fork server will not do: it reruns the user's main script, and is shared with the user's own code.
_BOOTSTRAP = (
    "import sys; handler, *fds = sys.argv[1:5]; sys.path[:] = sys.argv[5:]; del sys.argv[1:];"
    "from sdpa_harness.runner.fork_server import main; main(handler, *map(int, fds))"
)


def import_seconds(timeout: float) -> float:
    return max(IMPORT_SECONDS, timeout)


def too_slow_an_import(timeout: float) -> str:
    return f"did not finish an import within {import_seconds(timeout):g} s; a larger --timeout raises that limit"


class Lost(Exception):
    """The worker process died or hung. The message says how."""

    def __init__(self, state: channel.Clock, *, exit_code: int = 0, hung: str = "") -> None:
        self.signal = -exit_code if exit_code < 0 else None
        self.hung, self.made_a_call, self.in_call = bool(hung), state.made_a_call, state.in_call
        killed = self.signal and f"died of signal {self.signal} ({signal.strsignal(self.signal)})"
        super().__init__(hung or killed or f"exited with code {exit_code}")


class WorkerProcess:
    def __init__(self, handler_name: str, timeout: float) -> None:
        """The handler is named as `module:function`, so that only the worker has to import it."""
        self._timeout = timeout
        self._log, self._early_replies = channel.append_only_file(), channel.append_only_file()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(import_seconds(timeout))  # Its first reply comes after the imports.
        self._replies = self._control.makefile("rb")
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(channel.CLOCK_BYTES)
            self._clock, fds = (
                channel.Clock(shared.fileno()),
                (theirs.fileno(), shared.fileno(), self._early_replies.fileno()),
            )
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, [handler_name, *fds, *sys.path])],
                env={**_ENVIRON, **os.environ},
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C then reaches only the harness, which closes its workers.
            )
        self._connection: Connection | None = None
        self._pid = 0
        self._parent_state: ParentState | None = None  # The current process was last sent these.

    def interrupt(self) -> None:
        """End the server and its worker. Safe to call while another thread waits for a reply."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if not self._pid:
            self._server.kill()  # It may still be importing, and has no worker to clean up.

    def close(self) -> None:
        self.interrupt()
        self._server.wait()
        for resource in (self._connection, self._replies, self._control, self._log, self._early_replies, self._clock):
            if resource:
                resource.close()

    def restart(self) -> int:
        """End the worker process, freeing its memory, and return its exit code. The next request gets a new one."""
        if self._connection is None:
            return 0
        connection, self._connection, self._parent_state = self._connection, None, None
        with connection:
            return self._command()

    def ask(self, request: Request[Reply]) -> Reply:
        """Returns the reply. Raises Lost if the process dies or hangs, and any HarnessError that the handler raised."""
        connection = self._connection or self._fork()
        self._log.truncate(0)
        self._early_replies.truncate(0)
        self._clock.reset()
        parent_state = ParentState()
        try:
            connection.send((None if parent_state == self._parent_state else parent_state, request))
            self._parent_state = parent_state
            while not (limit := self._clock.overrun(self._timeout, import_seconds(self._timeout), OWN_WORK_SECONDS)):
                if connection.poll(min(_TICK, self._timeout / 2)):
                    reply: Reply | HarnessError = connection.recv()
                    if isinstance(reply, HarnessError):
                        raise reply
                    return reply
        except (EOFError, OSError):
            raise Lost(self._clock, exit_code=self.restart()) from None
        except HarnessError:
            raise
        except BaseException:  # After pytest's own timeout, say, a late reply must not answer the next request.
            self.restart()
            raise
        os.kill(self._pid, signal.SIGUSR1)
        connection.poll(0.5)  # This gives it time to print its stack and die.
        if (code := self.restart()) not in (-signal.SIGUSR1, -signal.SIGKILL):
            # It had died already, while a process of its own kept the connection open.
            raise Lost(self._clock, exit_code=code)
        how = too_slow_an_import(self._timeout) if self._clock.is_importing else f"gave no answer within {limit:g} s"
        raise Lost(self._clock, hung=how)

    def _fork(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._pid = self._command(theirs.fileno())
            self._connection = Connection(ours.detach())
        return self._connection

    def _command(self, *fds: int) -> int:
        try:
            socket.send_fds(self._control, [b"."], fds)
            return int(self._replies.readline())
        except TimeoutError:
            self._server.kill()
            raise HarnessFault(f"the process that starts workers {too_slow_an_import(self._timeout)}") from None
        except (OSError, ValueError):
            raise HarnessFault(f"the process that starts workers has ended\n{self.log_tail()}") from None

    def log_tail(self) -> str:
        return channel.log_tail(self._log.fileno())

    def early_replies(self) -> bytes:
        """Returns the lines that the worker wrote ahead while it answered the last request."""
        return channel.whole_lines(self._early_replies.fileno())
