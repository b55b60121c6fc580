"""Answers a run's requests, inside a worker. The fork server imports this module, and with it torch."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental.symbolic_shapes  # Autograd would import it in every worker, which takes a second.

from sdpa_cases import CaseError, captured
from sdpa_harness.backends import process_state
from sdpa_harness.backends.fitting import nearest
from sdpa_harness.backends.kernel_choice import activate_chosen_flash
from sdpa_harness.checks import cost
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.checks.loading import load_backend, load_guard, use_the_sdpa_of
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.checks.setup import Setup
from sdpa_harness.devices import device_fault, is_out_of_memory, open_device
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import json_line
from sdpa_harness.results.records import Result
from sdpa_harness.runner import files_read
from sdpa_harness.runner.messages import Batch, FindNearest, MeasureCost, Settings, SurveyRequest, Task, TaskReply
from sdpa_harness.runner.survey import survey
from sdpa_harness.workers.messages import Reply
from sdpa_harness.workers.service import Channel

_open_device = functools.cache(open_device)
_BATCH_SECONDS = 0.25  # Finished results may wait this long.


def answer(request: SurveyRequest | Batch | Task[Any] | MeasureCost | FindNearest, channel: Channel) -> object:
    try:
        match request:
            case SurveyRequest():
                device, modules = _applied(request.settings), set(sys.modules)
                _watch_files(*request.backends, *(request.guards or ()))
                with channel.clock.importing():
                    _ = [*map(load_backend, request.backends), *map(load_guard, request.guards or ())]
                return survey(request, device, sys.modules.keys() - modules)
            case Batch():
                return _run_batch(request, channel)
            case Task():
                setup = _setup(request.check, request.settings, channel)
                return _perform(lambda: request.function(setup, *request.args, **request.kwargs), setup.device)
            case MeasureCost():
                setup = _setup(request.check, request.settings, channel)
                return _perform(lambda: cost.of_guard(setup), setup.device)
            case FindNearest():
                _applied(request.settings)
                with channel.clock.importing():
                    backend = load_backend(request.backend)
                return [nearest(backend, case) for case in request.cases]
    except CaseError as error:  # A capture's files are read late.
        raise UsageError(str(error)) from None


def _applied(settings: Settings) -> torch.device:
    """Applies the settings and returns the device. Each check repeats this, as a kernel may change the thread count."""
    for path in set(settings.captures) - captured.opened.keys():
        captured.open_capture(path)
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    device = _open_device(settings.device, settings.slot)
    activate_chosen_flash(device)
    return device


def _setup(check: Check, settings: Settings, channel: Channel) -> Setup:
    device = _applied(settings)
    with channel.clock.importing():
        setup = Setup.load(check, device, channel.clock, settings.repeat)
    use_the_sdpa_of(check.backend)
    channel.clock.allow(setup.backend.time_factor)
    return setup


def _watch_files(*targets: Target | None) -> bool:
    """Starts to watch if one of these is a user's code that a later command can name. Returns whether one is."""
    is_named = any(target and ":" in target.name and not target.pickled for target in targets)
    if is_named:
        files_read.start_watching()
    return is_named


def _run_batch(batch: Batch, channel: Channel) -> Result:
    deadline = time.monotonic() + _BATCH_SECONDS
    for number, check in enumerate(batch.checks, 1):
        is_watched = _watch_files(check.backend, check.guard)
        result = run_check(_setup(check, batch.settings, channel))
        if is_watched and (files := files_read.newly_read()):
            result.files = dict.fromkeys(files, 0)  # The parent takes each checksum, once for all workers.
        parent_must_act = result.status not in ("pass", "unsupported") or check.measured
        if parent_must_act or number == len(batch.checks) or time.monotonic() > deadline:
            break
        channel.put(json_line(result))
        channel.begin_part()
    return result


def _perform(function: Callable[[], Reply | None], device: torch.device) -> TaskReply[Reply]:
    before = process_state.read()

    def is_spoilt() -> bool:
        return bool(device_fault(device) or process_state.changes_since(before))

    try:
        return TaskReply(function(), is_spoilt())
    except Exception as error:
        if is_spoilt() or is_out_of_memory(error):
            return TaskReply(None, spoilt_the_process=True)
        raise
