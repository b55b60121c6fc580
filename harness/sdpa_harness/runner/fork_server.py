"""Makes the slow imports once and forks a worker on demand, so that replacing a dead one is quick.

It never computes or opens a device, since a fork after either can hang. It lives as long as its control socket.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pkgutil
import resource
import selectors
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from sdpa_harness.runner import channel
from sdpa_harness.runner.channel import Clock

_PARENT = os.getppid()
_TICK = 0.1  # This is in seconds.
_PR_SET_PDEATHSIG = 1
_FORK_IS_UNSAFE = sys.platform == "darwin"  # Apple's frameworks, Metal among them, do not work in a mere fork.


def main(handler_name: str, control_fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    """Answer a connection with the pid of a worker that serves it, and the next message with its exit code."""
    control = socket.socket(fileno=control_fd)
    pkgutil.resolve_name(handler_name)
    gc.freeze()  # Otherwise each worker's collector would walk, and so copy, all imported objects.
    with contextlib.suppress(OSError):
        while fds := _next_message(control):
            if (pid := os.fork()) == 0:
                control.close()
                (_work_afresh if _FORK_IS_UNSAFE else work)(handler_name, fds[0], clock_fd, replies_fd)
            os.close(fds[0])
            try:
                control.sendall(b"%d\n" % pid)
                _next_message(control)
            finally:
                exit_code = _reap(pid)
            control.sendall(b"%d\n" % exit_code)
    os._exit(0)


def _next_message(control: socket.socket) -> list[int]:
    """Returns the next message's file descriptors. While it waits, it keeps the worker's log from filling the disk."""
    with selectors.PollSelector() as selector:  # Unlike select, it takes descriptors above 1023.
        selector.register(control, selectors.EVENT_READ)
        while not selector.select(_TICK):
            if os.getppid() != _PARENT:  # The harness has died, but a fork of it may hold the socket open.
                raise ConnectionError
            channel.trim_log(sys.stderr.fileno())
    return socket.recv_fds(control, 1, 1)[1]


def _die_with_the_server() -> None:
    """Has Linux kill this worker when the fork server dies, since a killed server cannot do that itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # It may have started others, such as a compiler.
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work_afresh(handler_name: str, fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    os.set_inheritable(fd, True)
    arguments = (handler_name, fd, clock_fd, replies_fd)
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import work; work{arguments}"
    os.execv(sys.executable, [sys.executable, "-u", "-c", program])


def work(handler_name: str, fd: int, clock_fd: int, replies_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _die_with_the_server()
        os.set_inheritable(fd, False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGFPE, signal.SIG_DFL)  # gmpy2, which sympy imports, would turn it into an abort.
        faulthandler.enable(sys.stderr, all_threads=False)
        faulthandler.register(signal.SIGUSR1, sys.stderr, all_threads=False, chain=True)  # It shows where it hangs.
        channel.serve(Connection(fd), channel.Channel(Clock(clock_fd), replies_fd), pkgutil.resolve_name(handler_name))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
