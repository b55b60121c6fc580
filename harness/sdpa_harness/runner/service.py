"""A worker's loop: one request in, one reply out."""

import contextlib
import functools
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection

import torch

from sdpa_cases import CaseError, captured
from sdpa_harness.backends import process_state
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.devices import device_fault, is_out_of_memory, open_device
from sdpa_harness.errors import HarnessError, HarnessFault, UsageError
from sdpa_harness.runner import spool
from sdpa_harness.runner.check import run_check
from sdpa_harness.runner.clock import Clock
from sdpa_harness.runner.loading import load_backend, load_guard, use_the_sdpa_of
from sdpa_harness.runner.messages import Batch, Check, Context, LastAnswer, MoreTime, SurveyRequest, Target, Task
from sdpa_harness.runner.survey import survey

_open_device = functools.cache(open_device)
_BATCH_SECONDS = 0.25  # for which finished results may wait
_UNEVENTFUL = ("pass", "unsupported")


def serve(connection: Connection, clock: Clock, spool_fd: int) -> None:
    environ, context, log = dict(os.environ), Context(None, 1, 0), os.dup(sys.stderr.fileno())

    def load(backends: Iterable[Target], guards: Iterable[Target]) -> None:
        with clock.importing():
            for target in backends:
                load_backend(target)
            for target in guards:
                load_guard(target)

    def begin(check: Check) -> None:
        clock.reset()
        os.ftruncate(log, 0)
        _adopt(context, context.environ)  # the last kernel may have changed the folder or the threads
        load([check.backend], [check.guard] if check.guard else [])
        use_the_sdpa_of(check.backend)
        clock.notify(MoreTime(load_backend(check.backend).time_factor))

    def answer(request: SurveyRequest | Task | Batch, device: torch.device) -> object:
        if isinstance(request, SurveyRequest):
            modules = set(sys.modules)
            load(request.backends, request.guards or ())
            return survey(request, device, sys.modules.keys() - modules)
        if isinstance(request, Task):
            begin(request.check)
            return _perform(request, device, clock)
        deadline = time.monotonic() + _BATCH_SECONDS
        for number, check in enumerate(request.checks, 1):
            begin(check)
            result = run_check(check, device, clock.notify)
            parent_must_act = result.status not in _UNEVENTFUL or check.measured
            if parent_must_act or number == len(request.checks) or time.monotonic() > deadline:
                break
            spool.put(spool_fd, result)
        return result

    with contextlib.suppress(EOFError):
        while True:
            changed, request = connection.recv()
            context = changed or context
            try:
                _adopt(context, environ)
                environ = context.environ
                reply = answer(request, _open_device(context.device, context.slot))
            except HarnessError as error:
                reply = error
            except CaseError as error:  # a capture's files are read late
                reply = UsageError(str(error))
            except Exception:
                reply = HarnessFault(traceback.format_exc())
            connection.send(reply)


def _perform(task: Task, device: torch.device, clock: Clock) -> object:
    restore_switches(load_backend(task.check.backend).support.conventions.precision)
    before = process_state.read()

    def is_spoilt() -> bool:
        return bool(device_fault(device) or process_state.changes_since(before))

    try:
        answer = pkgutil.resolve_name(task.function)(task.check, device, clock.notify, *task.arguments)
    except Exception as error:
        if is_spoilt() or is_out_of_memory(error):
            return LastAnswer(None)
        raise
    return LastAnswer(answer) if is_spoilt() else answer


def _adopt(context: Context, last_environ: dict[str, str]) -> None:
    """Apply only what changed in the parent, so that what a kernel's module set for itself stays."""
    os.chdir(context.folder)
    sys.path[:0] = [entry for entry in context.path if entry not in sys.path]
    if context.folder not in sys.path:
        sys.path.insert(0, context.folder)
    if context.environ is not last_environ:
        for name in last_environ.keys() - context.environ.keys():
            os.environ.pop(name, None)
        os.environ.update(dict(context.environ.items() - last_environ.items()))
    for path in set(context.captures) - captured.opened.keys():
        captured.open_capture(path)
    if torch.get_num_threads() != context.threads:
        torch.set_num_threads(context.threads)
