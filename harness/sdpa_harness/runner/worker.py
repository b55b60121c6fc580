"""The harness's handle on a worker process: it asks, waits, and replaces the process when that dies."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from sdpa_cases import Case
from sdpa_harness.errors import HarnessError, HarnessFault, UsageError
from sdpa_harness.results.records import FAILURES, Finding, Result, outside_a_kernel
from sdpa_harness.runner import clock, spool
from sdpa_harness.runner.messages import Batch, Check, Context, LastAnswer, Survey, SurveyRequest, Task

DEFAULT_TIMEOUT = 60.0
IMPORT_SECONDS = 180.0
OWN_WORK_SECONDS = 1800.0  # for references, which a kernel's timeout does not cover
_BATCH_CHECKS = 32
# A failed capture can leave torch's generator in capture mode.
_SPOILING = ("not_capturable", "process_state", "outside_kernel")
_TICK = 0.25  # seconds between looks at the clock

_ENVIRON = {
    # glibc would hand each freed tensor back to the system, and page faults would take much of the time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "OMP_WAIT_POLICY": "passive",  # spinning threads make small calls ten times slower on a busy machine
}

# Not multiprocessing's fork server: that one reruns the user's main script, and is shared with the user's own code.
_BOOTSTRAP = (
    "import sys; fds = sys.argv[1:4]; sys.path[:] = sys.argv[4:]; del sys.argv[1:];"
    "from sdpa_harness.runner.fork_server import main; main(*map(int, fds))"
)


def import_seconds(timeout: float) -> float:
    return max(IMPORT_SECONDS, timeout)


def too_slow_an_import(timeout: float) -> str:
    return f"did not finish an import within {import_seconds(timeout):g} s; a larger --timeout raises that limit"


class _Lost(Exception):
    """The worker process died or hung."""

    def __init__(self, how: str, state: clock.Clock, *, hung: bool) -> None:
        super().__init__(how)
        self.hung, self.kernel_ran, self.in_kernel = hung, state.kernel_ran, state.in_kernel


class Ran(NamedTuple):
    check: Check
    result: Result
    history: list[Case]  # of a failure: what its process had run before


class Worker:
    def __init__(self, device: str | None, threads: int, timeout: float, slot: int = 0) -> None:
        self._slot = slot
        self._device, self.threads, self._timeout = device, threads, timeout
        self._log, self._spool = spool.new_file(), spool.new_file()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(import_seconds(timeout))  # Its first reply comes once it has imported torch.
        self._replies = self._control.makefile("rb")
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(clock.BYTES)
            self._clock, fds = clock.Clock(shared.fileno()), (theirs.fileno(), shared.fileno(), self._spool.fileno())
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, [*fds, *sys.path])],
                env={**_ENVIRON, **os.environ},
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the harness, which then closes its workers
            )
        self._connection: Connection | None = None
        self._pid = 0
        self._context: Context | None = None  # the last that the current process got
        self.history: list[Case] = []  # what the current process has run

    def survey(self, request: SurveyRequest) -> Survey:
        try:
            survey: Survey = self._ask(request)
        except _Lost as lost:
            raise UsageError(f"while loading the backends and guards, the process {lost}\n{self._log_tail()}") from None
        return survey

    def run(self, check: Check) -> Result:
        return next(self.run_all([check])).result

    def run_all(self, checks: Sequence[Check]) -> Iterator[Ran]:
        """In batches, since a message for each check costs too much. After a failure the worker is free for others."""
        pending = deque(checks)
        while pending:
            history = self.history  # it outlives the process
            try:
                last: Result | _Lost = self._ask(Batch(list(itertools.islice(pending, _BATCH_CHECKS))))
            except _Lost as lost:
                last = lost
            for ended in [*spool.read(self._spool.fileno()), last]:
                check = pending.popleft()
                result = self._loss(check, ended, fresh=not history) if isinstance(ended, _Lost) else ended
                before = history.copy() if result.status in FAILURES else []
                if result.status != "unsupported" and history[-1:] != [check.case]:
                    history.append(check.case)
                yield Ran(check, self._concluded(result), before)

    def _loss(self, check: Check, lost: _Lost, *, fresh: bool) -> Result:
        if not lost.kernel_ran and (fresh or lost.hung):
            raise HarnessFault(f"before {check.id} could start, the process {lost}\n{self._log_tail()}") from None
        status = "timeout" if lost.hung else "crash"
        what = f"the process {lost}"
        return check.result(
            status=status, findings=[Finding(status, what) if lost.in_kernel else outside_a_kernel(what)]
        )

    def _concluded(self, result: Result) -> Result:
        if result.status in FAILURES:
            result.log = self._log_tail() or None
        if result.status in ("crash", "out_of_memory") or any(each.kind in _SPOILING for each in result.findings):
            self.retire_process()
        return result

    def perform(self, task: Task) -> Any:
        """The task's answer, or None if it cost the process."""
        try:
            answer = self._ask(task)
        except _Lost:
            return None
        if isinstance(answer, LastAnswer):
            self.retire_process()
            return answer.answer
        return answer

    def interrupt(self) -> None:
        """End the server and its worker. Safe to call while another thread waits in run()."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if not self._pid:
            self._server.kill()  # it may still be importing torch, and has no worker to clean up

    def close(self) -> None:
        self.interrupt()
        self._server.wait()
        for resource in (self._connection, self._replies, self._control, self._log, self._spool, self._clock):
            if resource:
                resource.close()

    def retire_process(self) -> int:
        """End the worker process, freeing its memory, and return its exit code. The next request gets a new one."""
        if self._connection is None:
            return 0
        connection, self._connection, self._context, self.history = self._connection, None, None, []
        with connection:
            return self._command()

    def _ask(self, request: SurveyRequest | Task | Batch) -> Any:
        connection = self._connection or self._fork()
        self._log.truncate(0)
        self._spool.truncate(0)
        self._clock.reset()
        context = Context(self._device, self.threads, self._slot)
        try:
            connection.send((None if context == self._context else context, request))
            self._context = context
            while not (patience := self._clock.overrun(self._timeout, import_seconds(self._timeout), OWN_WORK_SECONDS)):
                if connection.poll(min(_TICK, self._timeout / 2)):
                    if isinstance(reply := connection.recv(), HarnessError):
                        raise reply
                    return reply
        except (EOFError, OSError):
            raise _Lost(_describe_exit(self.retire_process()), self._clock, hung=False) from None
        except HarnessError:
            raise
        except BaseException:  # such as pytest's own timeout: the late reply must not answer the next request
            self.retire_process()
            raise
        os.kill(self._pid, signal.SIGUSR1)
        connection.poll(0.5)  # time to print its stack and die
        if (code := self.retire_process()) not in (-signal.SIGUSR1, -signal.SIGKILL):
            # It had died already, while a process of its own kept the connection open.
            raise _Lost(_describe_exit(code), self._clock, hung=False)
        how = too_slow_an_import(self._timeout) if self._clock.is_importing else f"gave no answer within {patience:g} s"
        raise _Lost(how, self._clock, hung=True)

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
            raise HarnessFault(f"the process that starts workers has ended\n{self._log_tail()}") from None

    def _log_tail(self) -> str:
        return spool.log_tail(self._log.fileno())


def _describe_exit(code: int) -> str:
    return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
