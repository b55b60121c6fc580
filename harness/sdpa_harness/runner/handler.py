"""Runs inside a worker process and answers the parent's requests: to run checks, or to inspect backends and guards.

A guard is a workaround that wraps a backend. The fork server imports this module, and with it torch.
"""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.fx.experimental.symbolic_shapes  # Autograd would import it in every worker, which takes a second.

from sdpa_cases import Case, CaseError, captured
from sdpa_cases.tensors import call_options
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends import Backend, loading, process_state
from sdpa_harness.backends.environment import activate_chosen_flash, describe_environment, require_chosen_kernels
from sdpa_harness.backends.fitting import Fit, features_to_add, fit, nearest, stand_ins
from sdpa_harness.backends.loading import load_backend, load_guard, resolve_callable, select_sdpa_for
from sdpa_harness.backends.process_state import restore_switches
from sdpa_harness.backends.spec import COMPILE_FACTOR
from sdpa_harness.backends.torch_kernels import default_kernel
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.model import calls_in_model
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.devices import device_fault, device_indices, is_out_of_memory, open_device
from sdpa_harness.errors import HarnessError, HarnessFault, UsageError
from sdpa_harness.guard_specs import GuardSpec, specs_of
from sdpa_harness.guards.built_in import BUILT_IN, Guard
from sdpa_harness.libraries import registries, triton_on_cpu
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.origins import origin_of
from sdpa_harness.results.files import json_line
from sdpa_harness.results.records import Result
from sdpa_harness.runner import code_tracking
from sdpa_harness.runner.channel import Channel, Reply
from sdpa_harness.runner.worker import BackendFacts, Probe, Settings
from sdpa_harness.targets import Target

_open_device = functools.cache(open_device)
_loaded_models: set[Target] = set()
_BATCH_SECONDS = 0.25  # Finished results may wait this long.


def serve(connection: Connection, channel: Channel) -> None:
    """Answers each request with one reply, until the parent closes the connection. A request names a function here."""
    with contextlib.suppress(EOFError):
        while True:
            parent_state, (function, *args) = connection.recv()
            try:
                if parent_state:
                    channel.follow_parent(parent_state)
                channel.begin_part()
                reply = globals()[function](channel, *args)
            except HarnessError as error:
                reply = error
            except CaseError as error:  # A capture's files are read on first use, which may be here.
                reply = UsageError(str(error))
            except Exception:
                reply = HarnessFault(traceback.format_exc())
            connection.send(reply)


def _apply_settings(settings: Settings) -> torch.device:
    """Returns the device. Each check repeats this, as a kernel may change the thread count."""
    for path in set(settings.captures) - captured.opened.keys():
        captured.open_capture(path)
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    device = _open_device(settings.device, settings.slot)
    activate_chosen_flash(device)
    return device


def _prepare_for(backend: Target, device: torch.device) -> None:
    """Imports a user's kernel under patches to the whole process, which only a worker may make."""
    if device.type == "cpu" and origin_of(backend.name).is_users_code:
        triton_on_cpu.enable_on_import()
        with process_state.garbage_in_new_memory():
            load_backend(backend)


def _set_up(check: Check, settings: Settings, channel: Channel) -> Setup:
    # A user's model has the process to itself, and keeps what it has set there, as it would when it ships.
    device, has_model = _apply_settings(settings), check.model in _loaded_models
    with channel.clock.importing():
        _prepare_for(check.backend, device)
        setup = Setup.load(check, device, channel.clock, settings.repeat, keep_switches=has_model)
    if not has_model:
        select_sdpa_for(check.backend)
    if check.model:
        _loaded_models.add(check.model)
    is_interpreted = triton_on_cpu.has_kernels() and origin_of(check.backend.name).is_users_code
    channel.clock.allow(COMPILE_FACTOR if is_interpreted else setup.backend.time_factor)
    return setup


def _watch_files(*targets: Target | None) -> bool:
    """If a target is a user's importable code, starts to track the files that are read, and returns True."""
    is_named = any(target and origin_of(target.name).is_users_code and not target.pickled for target in targets)
    if is_named:
        code_tracking.start_watching()
    return is_named


def run_batch(channel: Channel, settings: Settings, checks: Sequence[Check]) -> Result:
    """Runs checks until one fails or `_BATCH_SECONDS` pass. Returns the last result, and sends the others by file."""
    deadline = time.monotonic() + _BATCH_SECONDS
    for number, check in enumerate(checks, 1):
        is_watched = not (check.model or check.patch) and _watch_files(check.backend, check.guard)
        result = run_check(_set_up(check, settings, channel))
        if is_watched and (files := code_tracking.newly_read()):
            result.files = dict.fromkeys(files, 0)  # The parent computes each checksum, once for all workers.
        parent_must_act = result.status not in ("pass", "unsupported") or check.measures_guard_cost
        if parent_must_act or number == len(checks) or time.monotonic() > deadline:
            break
        channel.reply_early(json_line(result))
        channel.begin_part()
    return result


def run_task(
    channel: Channel, settings: Settings, check: Check, function: Callable[..., Reply], args: Any, kwargs: Any
) -> tuple[Reply | None, bool]:
    """Calls a function with the check's `Setup`. Returns its value, and whether it has corrupted the process."""
    setup = _set_up(check, settings, channel)
    before = process_state.read()

    def is_corrupted() -> bool:
        return bool(device_fault(setup.device) or process_state.changes_since(before))

    try:
        return function(setup, *args, **kwargs), is_corrupted()
    except Exception as error:
        if is_corrupted() or is_out_of_memory(error):
            return None, True
        raise


def _load(channel: Channel, settings: Settings, target: Target) -> Backend:
    device = _apply_settings(settings)
    with channel.clock.importing():
        _prepare_for(target, device)
        return load_backend(target)


def nearest_cases(channel: Channel, settings: Settings, target: Target, cases: Sequence[Case]) -> list[Case | None]:
    backend = _load(channel, settings, target)
    return [nearest(backend, case) for case in cases]


def stand_ins_for(channel: Channel, settings: Settings, target: Target, case: Case, suite: str) -> list[Case]:
    return stand_ins(_load(channel, settings, target), case, suite)


def probe(
    channel: Channel,
    settings: Settings,
    backend_targets: Sequence[Target],
    of_suite: str | None,
    guard_targets: Sequence[Target] | None,
    cases: Sequence[Case],
    fitted_suite: str | None,
    callables: Mapping[str, Target],
) -> Probe:
    device, modules_before = _apply_settings(settings), set(sys.modules)
    _watch_files(*backend_targets, *(guard_targets or ()))
    named = {target.name: _load(channel, settings, target) for target in backend_targets}
    with channel.clock.importing():
        for target in guard_targets or ():
            if not target.is_patch:
                load_guard(target)
    imported = sys.modules.keys() - modules_before
    backends = (loading.backends_for_suite(of_suite) if of_suite else {}) | named
    if device.type != "cpu" and not of_suite:
        _refuse_interpreter_beside_gpu_kernels(backends)
    guards = list(BUILT_IN) if guard_targets is None else [target.name for target in guard_targets]
    names = [*backends, *(spec.name for guard in guards for spec in specs_of(guard))]
    names += [case.problem.function for case in cases if case.problem.function]
    users_modules = [origin.module for origin in map(origin_of, names) if origin.is_users_code]
    if any(origin_of(name).registry for name in backends):
        users_modules += registries.plugins()

    restore_switches(None)  # Record the environment with the global torch settings that the checks run under.
    require_chosen_kernels(device)
    environment = describe_environment(device)
    if packages := {package for backend in backends.values() for package in backend.packages}:
        # Versions come from metadata, since an import would lock in Triton's interpreter mode. Distribution names vary.
        distributions = metadata.packages_distributions()
        for name in sorted(packages & distributions.keys()):
            environment.details[name] = metadata.version(distributions[name][0])
    for backend in backends.values():
        environment.details |= backend.details()

    fits = dict.fromkeys(backends, Fit([], {}))
    if fitted_suite:
        fits |= {name: fit(named[name], cases, fitted_suite) for name in named}
    cases = [*cases, *(case for each in fits.values() for case in each.added)]
    facts = {name: _backend_facts(backend, device, cases, fits[name]) for name, backend in backends.items()}
    reference, patches = reference_fingerprints(), [target for target in guard_targets or () if target.is_patch]
    for case in cases:  # A user's model or patch may change the process, so those are loaded last.
        if case.problem.function:
            _calls_of(case, device, callables)
    guarded = guarded_cases(guards, cases, device, callables)
    with channel.clock.importing():
        for patch in patches:
            resolve_callable("patch", patch)
            guarded[patch.name] = frozenset(case.id for case in cases if case.problem.is_model)
    return Probe(
        environment,
        backends=facts,
        built_in_backends=loading.known_names(backends),
        guarded_cases=guarded,
        reference=reference,
        devices=len(device_indices(device)),
        code=code_tracking.code_checksums(users_modules, imported if users_modules else ()),
    )


def _refuse_interpreter_beside_gpu_kernels(backends: dict[str, Backend]) -> None:
    """Triton's interpreter silently takes over all Triton kernels. Only torch's own backends are sure to have none."""
    interpreted = [name for name, each in backends.items() if each.always_interprets]
    others = [name for name, each in backends.items() if not (each.always_interprets or each.is_plain_sdpa)]
    if interpreted and others:
        raise UsageError(
            f"{interpreted[0]} turns Triton's interpreter on, which would keep {others[0]} off the GPU;"
            " run them one after the other, or with --device cpu"
        )


def _backend_facts(backend: Backend, device: torch.device, cases: Sequence[Case], fitted: Fit) -> BackendFacts:
    return BackendFacts(
        description=backend.description,
        why_unavailable=backend.why_unavailable(device),
        suites=backend.suites,
        is_packed=backend.is_packed,
        chooses_a_kernel=backend.chooses_a_kernel,
        supports_every_call=backend.supports_every_call,
        conventions=backend.support.conventions.differences_from_torch(),
        features=features_to_add(backend),
        added_cases=fitted.added,
        declined=frozenset(case.id for case in cases if backend.unguarded_support.first_unsupported_in(case)),
        supported_values=fitted.supported_values,
    )


def guarded_cases(
    guards: Sequence[str], cases: Sequence[Case], device: torch.device, callables: Mapping[str, Target] | None = None
) -> dict[str, frozenset[str]]:
    """Returns each guard's case ids. A built-in guard runs where it alters a call, and a user's wherever it can."""
    found: dict[str, set[str]] = {guard: set() for guard in guards}
    specs = [(guard, spec) for guard in guards for spec in specs_of(guard)]
    for case in cases:  # Going case by case keeps its tensor layouts cached.
        if case.problem.can_be_guarded:
            for guard, spec in specs:
                if _runs_on(spec, case, device, callables or {}):
                    found[guard].add(case.id)
    return {guard: frozenset(ids) for guard, ids in found.items()}


def _calls_of(case: Case, device: torch.device, callables: Mapping[str, Target]) -> list[Case]:
    if not case.problem.is_model:
        return [case]
    name = case.problem.function
    return calls_in_model(case, callables.get(name, Target(name)) if name else None, device)


def _runs_on(spec: GuardSpec, case: Case, device: torch.device, callables: Mapping[str, Target]) -> bool:
    if spec.for_invalid_calls != (case.problem.invalid != "none"):
        return False
    if spec.is_users_code:
        return True
    calls = _calls_of(case, device, callables)
    if spec.alters:
        return any(map(spec.alters, calls))
    if spec.avoids:
        is_on_its_device = (spec.avoids == "cpu") == (device.type == "cpu")
        return is_on_its_device and any(default_kernel(call, device) == spec.avoids for call in calls)
    return any(alters_arguments(BUILT_IN[spec.name], call) for call in calls)


@functools.lru_cache(maxsize=1)  # Each guard is asked about one case in turn.
def _meta_arguments(case: Case) -> tuple[list[torch.Tensor], dict[str, Any]]:
    views = {}
    for name, place in case.call_placements().items():
        if (name, case.problem.mask_type) != ("mask", "causal_bias"):
            buffer = torch.empty(place.end, dtype=torch_dtype(case.problem.dtype_of(name)), device="meta")
            views[name] = buffer.as_strided(place.shape, place.strides, place.offset)
    return [views[name] for name in "qkv"], call_options(case.problem, views.get("mask"))


def alters_arguments(guard: Guard, case: Case) -> bool:
    """Returns whether the guard passes on anything but the very arguments that it got. Meta tensors are enough."""
    tensors, options = _meta_arguments(case)
    passed: list[Any] = []

    def spy(*args: Any, **kwargs: Any) -> Any:
        passed.extend([*args, *kwargs.values()])

    guard(spy)(*tensors, **options)
    return list(map(id, passed)) != list(map(id, [*tensors, *options.values()]))
