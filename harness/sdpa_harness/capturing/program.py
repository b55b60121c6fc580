"""Runs the program of the `capture` command, with the signals and open files that it would have had without it."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import sdpa_cases
from sdpa_harness.capturing.files import Draft
from sdpa_harness.origins import origin_of
from sdpa_harness.results.files import as_usage_error

_STARTUP = Path(__file__).with_name("startup")  # Its sitecustomize starts recording in each process.
_STOPS = (signal.SIGINT, signal.SIGTERM)
# A scheduler or a user sends these to a job.
_NAMES = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG")
_REAL_TIME = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
_PASSED_ON = (*_STOPS, *(getattr(signal, name) for name in _NAMES), *_REAL_TIME)
_POLL_SECONDS = 0.02
# This process starts with those signals blocked. It reads a number and a time, and answers whether it got that signal.
_WITNESS = """
import signal, sys, time
received, latest = [], {}
def note(number, frame):
    received.append(number)
    latest[number] = time.time()
for number in (blocked := signal.pthread_sigmask(signal.SIG_BLOCK, [])):
    signal.signal(number, note)
signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
for number, when in (map(float, line.split()) for line in sys.stdin):
    time.sleep(0.1)  # A scheduler signals a job's processes one by one.
    # Two of a kind in quick succession may have merged into one here.
    print(number in received or latest.get(number, 0) > when - 0.1, flush=True)
    if number in received:
        received.remove(number)
"""


def run_program(command: list[str], draft: Draft, options: dict[str, Any]) -> str | None:
    """Returns how the program has failed or was stopped, or None if it ran to its end."""
    roots = [str(Path(sdpa_cases.__file__).parents[1]), str(_STARTUP.parents[2])]
    if options["backend"] and origin_of(options["backend"]).is_users_code:
        roots.append(os.getcwd())
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    settings = json.dumps([roots, str(draft.path), str(draft.scratch), options])
    environ = {**os.environ, "PYTHONPATH": search_path, "SDPA_HARNESS_CAPTURE": settings}
    with as_usage_error(f"cannot run {command[0]}"):
        # The program inherits what the shell has opened for it, as with <(...).
        program = subprocess.Popen(command, env=environ, close_fds=False)
    received = _wait_passing_signals(program, command)
    if status := program.returncode:
        return f"the program died of signal {-status}" if status < 0 else f"the program exited with {status}"
    return next((f"the program was stopped by {each.name}" for each in _STOPS if each in received), None)


def _wait_passing_signals(program: "subprocess.Popen[bytes]", words: list[str]) -> list[int]:
    """Returns the signals that came. One that was sent to the whole job, as Ctrl-C is, has reached the program already.

    A second one would often stop it at once. So a signal is passed on only if an idle child has not got it too.
    """
    received: list[tuple[int, float]] = []

    def note(number: int, _frame: object) -> None:
        received.append((number, time.time()))

    handlers = {number: signal.signal(number, note) for number in _PASSED_ON}
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, _PASSED_ON)
    # With the program's words in its own command, the witness is also found by `pkill -f`.
    command, pipe, handled = [sys.executable, "-I", "-S", "-c", _WITNESS, *words], subprocess.PIPE, 0
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, preexec_fn=block) as witness:
        assert witness.stdin
        assert witness.stdout
        while program.poll() is None:
            time.sleep(_POLL_SECONDS)
            for number, when in received[handled:]:
                handled += 1
                with contextlib.suppress(BrokenPipeError):
                    witness.stdin.write(b"%d %f\n" % (number, when))
                has_left_our_group = program.poll() is None and os.getpgid(program.pid) != os.getpgrp()
                if witness.stdout.readline() != b"True\n" or has_left_our_group:
                    program.send_signal(number)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return [number for number, _ in received]
