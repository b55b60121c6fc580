"""Starts worker processes, sends them requests, and replaces one that dies or hangs.

The parent holds a `WorkerProcess`. It starts a fork server, `main`, which imports torch once and forks a worker on
demand, so that restarts are quick. The server never computes or opens a device, since a fork after either can hang.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import os
import pkgutil
import re
import resource
import selectors
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from typing import Any, NoReturn

from sdpa_harness.errors import HarnessFault, frames_to_show
from sdpa_harness.runner.channel import CLOCK_BYTES, Channel, Clock, ParentState

IMPORT_SECONDS = 180.0
SECONDS_BETWEEN_CALLS = 1800.0  # This limits the harness's own work between two calls of a kernel.
_PARENT_POLL, _SERVER_POLL = 0.25, 0.1  # The parent and the fork server poll this often, in seconds.
_SERVE = "sdpa_harness.runner.handler:serve"  # A worker runs this function. Importing it here would import torch.
_PR_SET_PDEATHSIG = 1
_FORK_IS_UNSAFE = sys.platform == "darwin"  # Apple's frameworks, Metal among them, do not work in a mere fork.

_TAIL_BYTES = 2000  # A result keeps this much of the log.
_READ_BYTES = 2**16
_MAX_LOG_BYTES = 2**22
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
# This matches the end of Python's dump after a crash, which would crowd out the frames of the code under test.
_DUMP_NOISE = re.compile(
    rb'^(Extension modules: .*|  File "(.*sdpa_harness/(runner|checks)/\w+\.py|<string>)", line \d+ in .*)\n?',
    re.MULTILINE,
)

_ENVIRON = {
    # glibc would hand each freed tensor back to the system, and page faults would take much of the time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "OMP_WAIT_POLICY": "passive",  # Spinning threads make small calls ten times slower on a busy machine.
}

# multiprocessing's fork server will not do: it reruns the user's main script, and is shared with the user's own code.
_BOOTSTRAP = (
    "import sys; fds = sys.argv[1:4]; sys.path[:] = sys.argv[4:]; del sys.argv[1:];"
    "from sdpa_harness.runner.process import main; main(*map(int, fds))"
)


def import_seconds(timeout: float) -> float:
    return max(IMPORT_SECONDS, timeout)


def import_timeout_message(timeout: float) -> str:
    return f"did not finish an import within {import_seconds(timeout):g} s; a larger --timeout raises that limit"


class Lost(Exception):
    """The worker process died or hung. The message says how."""

    def __init__(self, exit_code: int = 0, *, hung: str = "") -> None:
        self.signal = -exit_code if exit_code < 0 else None
        self.hung = bool(hung)
        if self.signal:
            super().__init__(f"died of signal {self.signal} ({signal.strsignal(self.signal)})")
        else:
            super().__init__(hung or f"exited with code {exit_code}")


class WorkerProcess:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._log, self._early_replies = TemporaryFile(buffering=0), TemporaryFile(buffering=0)  # noqa: SIM115
        for file in (self._log, self._early_replies):  # Writes must go to the end, even after it has been truncated.
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        self._control, theirs = socket.socketpair()
        self._control.settimeout(import_seconds(timeout))  # The server first replies after importing torch.
        self._replies = self._control.makefile("rb")
        with theirs, TemporaryFile() as shared:
            shared.truncate(CLOCK_BYTES)
            self._clock = Clock(shared.fileno())
            fds = (theirs.fileno(), shared.fileno(), self._early_replies.fileno())
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, [*fds, *sys.path])],
                env={**_ENVIRON, **os.environ},
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C then reaches only the harness, which closes its workers.
            )
        self._connection: Connection | None = None
        self._pid = 0
        self._parent_state: ParentState | None = None  # The current worker has this state.

    def interrupt(self) -> None:
        """Ends the server and its worker. It is safe to call while another thread waits for a reply."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if not self._pid:
            self._server.kill()  # The server may still be importing, and has no worker to clean up.

    def close(self) -> None:
        self.interrupt()
        self._server.wait()
        for each in (self._connection, self._replies, self._control, self._log, self._early_replies):
            if each:
                each.close()

    def restart(self) -> int:
        """Ends the worker process, freeing its memory, and returns its exit code. The next request gets a new one."""
        if self._connection is None:
            return 0
        connection, self._connection, self._parent_state = self._connection, None, None
        with connection:
            return self._command()

    def ask(self, request: object) -> Any:
        """Returns the worker's reply. Raises Lost if the process dies or hangs."""
        if self._connection is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self._pid = self._command(theirs.fileno())
                self._connection = Connection(ours.detach())
        self._log.truncate(0)
        self._early_replies.truncate(0)
        self._clock.reset()
        parent_state = ParentState()
        try:
            self._connection.send((None if parent_state == self._parent_state else parent_state, request))
            self._parent_state = parent_state
            while not (
                limit := self._clock.overrun(self._timeout, import_seconds(self._timeout), SECONDS_BETWEEN_CALLS)
            ):
                if self._connection.poll(min(_PARENT_POLL, self._timeout / 2)):
                    return self._connection.recv()
        except (EOFError, OSError):
            raise Lost(self.restart()) from None
        except BaseException:  # After pytest's own timeout, say, a late reply must not answer the next request.
            self.restart()
            raise
        os.kill(self._pid, signal.SIGUSR1)
        self._connection.poll(0.5)  # This gives the worker time to print its stack and die.
        if (code := self.restart()) not in (-signal.SIGUSR1, -signal.SIGKILL):
            # The worker had died already, while one of its child processes kept the connection open.
            raise Lost(code)
        if self._clock.read().is_importing:
            raise Lost(hung=import_timeout_message(self._timeout))
        raise Lost(hung=f"gave no answer within {limit:g} s")

    def _command(self, *fds: int) -> int:
        """Has the server fork a worker for a socket or, without one, end its worker. Returns a pid or exit code."""
        try:
            socket.send_fds(self._control, [b"."], fds)
            return int(self._replies.readline())
        except TimeoutError:
            self._server.kill()
            raise HarnessFault(f"the process that starts workers {import_timeout_message(self._timeout)}") from None
        except (OSError, ValueError):
            raise HarnessFault(f"the process that starts workers has ended\n{self.log_tail()}") from None

    def log_tail(self) -> str:
        text = _end_of_file(self._log.fileno())
        return _DUMP_NOISE.sub(b"", text)[-_TAIL_BYTES:].decode(errors="replace").strip()

    def dumped_frames(self) -> list[str]:
        """Returns the user's frames in the stack that Python has dumped on a crash or a hang."""
        dump = _end_of_file(self._log.fileno()).decode(errors="replace").rpartition("(most recent call first)")[2]
        found = _DUMPED_FRAME.findall(dump)
        return frames_to_show([traceback.FrameSummary(file, int(line), name) for file, line, name in reversed(found)])

    def early_replies(self) -> bytes:
        """Returns the whole lines that the worker wrote to the reply file during the last request."""
        fd = self._early_replies.fileno()
        lines = os.pread(fd, os.fstat(fd).st_size, 0)
        return lines[: lines.rfind(b"\n") + 1]


def _end_of_file(fd: int) -> bytes:
    return os.pread(fd, _READ_BYTES, max(0, os.fstat(fd).st_size - _READ_BYTES))


def main(control_fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    """Runs the fork server, which answers `WorkerProcess._command` until the control socket closes."""
    control, parent = socket.socket(fileno=control_fd), os.getppid()
    gc.disable()  # Importing torch leaves little garbage, and looking for it takes a fifth of the time.
    pkgutil.resolve_name(_SERVE)
    gc.freeze()  # Otherwise each worker's collector would walk, and so copy, all imported objects.
    gc.enable()
    with contextlib.suppress(OSError):
        while fds := _next_message(control, parent):
            if (pid := os.fork()) == 0:
                control.close()
                run_worker = _work_in_a_new_python if _FORK_IS_UNSAFE else work
                run_worker(fds[0], clock_fd, replies_fd)
            os.close(fds[0])
            try:
                control.sendall(b"%d\n" % pid)
                _next_message(control, parent)
            finally:
                exit_code = _reap(pid)
            control.sendall(b"%d\n" % exit_code)
    os._exit(0)


def _next_message(control: socket.socket, parent: int) -> list[int]:
    """Returns the next message's file descriptors. While it waits, it keeps the worker's log from filling the disk."""
    with selectors.PollSelector() as selector:  # Unlike select, it takes descriptors above 1023.
        selector.register(control, selectors.EVENT_READ)
        while not selector.select(_SERVER_POLL):
            if os.getppid() != parent:  # The harness has died, but a fork of it may hold the socket open.
                raise ConnectionError
            if os.fstat(log := sys.stderr.fileno()).st_size > _MAX_LOG_BYTES:
                tail = _end_of_file(log)
                os.ftruncate(log, 0)
                os.write(log, tail)
    return socket.recv_fds(control, 1, 1)[1]


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # The worker may have started other processes, such as a compiler.
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work_in_a_new_python(fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    os.set_inheritable(fd, True)
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import work; work({fd}, {clock_fd}, {replies_fd})"
    )
    os.execv(sys.executable, [sys.executable, "-u", "-c", program])


def work(fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":  # Linux kills this worker when the server dies, which a killed server cannot do.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(fd, False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGFPE, signal.SIG_DFL)  # gmpy2, which sympy imports, would turn it into an abort.
        faulthandler.enable(sys.stderr, all_threads=False)
        faulthandler.register(signal.SIGUSR1, sys.stderr, all_threads=False, chain=True)  # This locates a hang.
        pkgutil.resolve_name(_SERVE)(Connection(fd), Channel(Clock(clock_fd), replies_fd))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
