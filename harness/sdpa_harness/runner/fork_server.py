"""A process that has imported torch and forks a worker on demand, so that replacing a dead one is quick.

It never computes or initialises CUDA, since a fork after either can hang. It lives as long as its control socket.
"""

import contextlib
import faulthandler
import gc
import os
import resource
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import torch.fx.experimental.symbolic_shapes  # noqa: F401  autograd would import it in every worker, for a second

from sdpa_harness.runner import service
from sdpa_harness.runner.clock import Clock

_FORK_IS_UNSAFE = sys.platform == "darwin"  # Apple's frameworks, Metal among them, do not work in a mere fork.


def main(control_fd: int, clock_fd: int, spool_fd: int) -> NoReturn:
    """Answer a connection with the pid of a worker that serves it, and the next message with its exit code."""
    control = socket.socket(fileno=control_fd)
    gc.freeze()  # or every worker's collector walks, and so copies, all of torch's objects
    with contextlib.suppress(OSError):
        while fds := socket.recv_fds(control, 1, 1)[1]:
            if (pid := os.fork()) == 0:
                control.close()
                (_work_afresh if _FORK_IS_UNSAFE else work)(fds[0], clock_fd, spool_fd)
            os.close(fds[0])
            try:
                control.sendall(b"%d\n" % pid)
                control.recv(1)
            finally:
                exit_code = _reap(pid)
            control.sendall(b"%d\n" % exit_code)
    os._exit(0)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # whatever the kernel started, such as a compiler
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work_afresh(fd: int, clock_fd: int, spool_fd: int) -> NoReturn:
    os.set_inheritable(fd, True)
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import work; work{fd, clock_fd, spool_fd}"
    os.execv(sys.executable, [sys.executable, "-u", "-c", program])


def work(fd: int, clock_fd: int, spool_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.set_inheritable(fd, False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(sys.stderr, all_threads=False)
        faulthandler.register(signal.SIGUSR1, sys.stderr, all_threads=False, chain=True)  # says where it hangs
        service.serve(Connection(fd), Clock(clock_fd), spool_fd)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
