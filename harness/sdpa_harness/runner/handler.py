"""Answers a run's requests, inside a worker. The fork server imports this module, and with it torch.

Answers what planning has to ask torch: which backends there are, and which cases each guard would alter.

Decides on which cases each guard runs beside the unguarded check.
"""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from typing import Any

import torch
import torch.fx.experimental.symbolic_shapes  # Autograd would import it in every worker, which takes a second.

from sdpa_cases import Case, CaseError, captured
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.operands.placement import Placement
from sdpa_cases.operands.tensors import call_options
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.suites import COVERING
from sdpa_cases.traits import has_hidden_rows
from sdpa_harness import guards
from sdpa_harness.backends import process_state, registry
from sdpa_harness.backends.base import Backend
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.backends.families import registries
from sdpa_harness.backends.families.torch_sdpa import default_kernel
from sdpa_harness.backends.fitting import Fit, fit, nearest
from sdpa_harness.backends.kernel_choice import activate_chosen_flash, require_chosen_kernels
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.checks import cost
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.checks.loading import load_backend, load_guard, use_the_sdpa_of
from sdpa_harness.checks.model_runs import calls_in_model
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.checks.setup import Setup
from sdpa_harness.devices import device_fault, is_out_of_memory, like_devices, open_device
from sdpa_harness.errors import UsageError
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.results.backend_names import registry_of
from sdpa_harness.results.files import json_line
from sdpa_harness.results.records import AVOIDED_KERNELS, Result
from sdpa_harness.runner import code_tracking
from sdpa_harness.runner.channel import Channel, Reply
from sdpa_harness.runner.code_tracking import code_digest
from sdpa_harness.runner.worker import (
    BackendFacts,
    Batch,
    FindNearest,
    MeasureCost,
    Settings,
    Survey,
    SurveyRequest,
    Task,
    TaskReply,
)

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
        code_tracking.start_watching()
    return is_named


def _run_batch(batch: Batch, channel: Channel) -> Result:
    deadline = time.monotonic() + _BATCH_SECONDS
    for number, check in enumerate(batch.checks, 1):
        is_watched = _watch_files(check.backend, check.guard)
        result = run_check(_setup(check, batch.settings, channel))
        if is_watched and (files := code_tracking.newly_read()):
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


def survey(request: SurveyRequest, device: torch.device, modules: Collection[str]) -> Survey:
    """Returns the survey. `modules` are those that loading the request's backends and guards has imported."""
    backends = registry.for_suite(request.backends_of_suite) if request.backends_of_suite else {}
    backends |= {target.name: load_backend(target) for target in request.backends}
    if device.type != "cpu" and not request.backends_of_suite:
        _refuse_interpreter_beside_gpu_kernels(backends)
    chosen = list(map(Target, guards.BUILT_IN) if request.guards is None else request.guards)
    own = [part for name in (*backends, *(each.name for each in chosen)) for part in name.split("+") if ":" in part]
    own += registries.plugins() if any(map(registry_of, backends)) else []
    restore_switches(None)  # The environment is recorded as the checks have it.
    require_chosen_kernels(device)
    environment = describe_environment(device)
    packages = {package for backend in backends.values() for package in backend.packages}
    environment.details |= _versions(packages) if packages else {}
    environment.details |= {name: text for backend in backends.values() for name, text in backend.details().items()}
    named = {target.name for target in request.backends} if request.fitted_suite else set()
    fits = {name: fit(backends[name], request.cases, all_pairs=request.fitted_suite in COVERING) for name in named}
    cases = [*request.cases, *(case for each in fits.values() for case in each.added)]
    return Survey(
        environment,
        backends={name: _facts(each, device, cases, fits.get(name, Fit([], {}))) for name, each in backends.items()},
        built_in_backends=registry.names_beside(backends),
        guarded_cases=guarded_cases([target.name for target in chosen], cases, device),
        reference=reference_fingerprints(),
        devices=len(like_devices(device)),
        code=code_digest(own, modules if own else ()),
    )


def _refuse_interpreter_beside_gpu_kernels(backends: dict[str, Backend]) -> None:
    """Only torch's own backends are sure to have no Triton kernel, which the interpreter would take over unseen."""
    interpreted = [name for name, each in backends.items() if each.always_interprets]
    others = [name for name, each in backends.items() if not (each.always_interprets or each.is_torchs_own)]
    if interpreted and others:
        raise UsageError(
            f"{interpreted[0]} turns Triton's interpreter on, which would keep {others[0]} off the GPU;"
            " run them one after the other, or with --device cpu"
        )


def _facts(backend: Backend, device: torch.device, cases: Sequence[Case], fitted: Fit) -> BackendFacts:
    return BackendFacts(
        description=backend.description,
        why_unavailable=backend.why_unavailable(device),
        suites=backend.suites,
        is_packed=backend.is_packed,
        chooses_a_kernel=backend.chooses_a_kernel,
        takes_every_call=backend.takes_every_call,
        conventions=backend.support.conventions.departures(),
        features=[] if backend.name or backend.is_packed else list(backend.support.features),
        added_cases=fitted.added,
        declined=frozenset(case.id for case in cases if any(backend.takes.objections(case.problem))),
        levels=fitted.levels,
    )


def _versions(packages: set[str]) -> dict[str, str]:
    """Returns versions from metadata, since an import would fix whether Triton interprets. Distribution names vary."""
    distributions = metadata.packages_distributions()
    return {name: metadata.version(distributions[name][0]) for name in sorted(packages & distributions.keys())}


# These predicates say which cases a guard alters. The guards read values, or are slow on meta tensors.
_ALTERS: dict[str, Callable[[Case], bool]] = {
    "align-mask": lambda case: _has_mask_tensor(case),
    "keep-saved-strides": lambda case: case.problem.autograd == "save_on_cpu",
    "repeat-kv": lambda case: case.problem.kv_heads != case.problem.heads,
    "cast-mask": lambda case: _has_mask_tensor(case) and case.problem.mask_type == "fp32",
    "rescue-rows": lambda case: has_hidden_rows(case) and not case.problem.sinks,  # A sink rescues them itself.
    "fold-scale": lambda case: case.problem.scale not in (None, 1),
}


def guarded_cases(names: Sequence[str], cases: Sequence[Case], device: torch.device) -> dict[str, frozenset[str]]:
    """Returns each guard's case ids. A built-in guard runs where it alters a call, and a user's wherever it can."""

    def is_altered(part: str, case: Case) -> bool:
        if not case.problem.can_be_guarded:
            return False
        if case.problem.invalid != "none" or part == "reject-invalid":
            return case.problem.invalid != "none" and part == "reject-invalid"
        if part not in guards.BUILT_IN:
            return True
        calls = calls_in_model(case.problem) if isinstance(case.problem, ModelProblem) else [case]
        return any(_built_in_alters(part, call, device) for call in calls)

    found: dict[str, set[str]] = {name: set() for name in names}
    for case, name in itertools.product(cases, names):  # Going case by case keeps its placements cached.
        if any(is_altered(part, case) for part in name.split("+")):
            found[name].add(case.id)
    return {name: frozenset(ids) for name, ids in found.items()}


def _built_in_alters(name: str, case: Case, device: torch.device) -> bool:
    if name in _ALTERS:
        return _ALTERS[name](case)
    if kernel := AVOIDED_KERNELS.get(name):
        return (kernel == "cpu") == (device.type == "cpu") and _default_kernel(case, device) == kernel
    return alters(guards.BUILT_IN[name], case)


_default_kernel = functools.cache(default_kernel)


def _has_mask_tensor(case: Case) -> bool:
    problem = case.problem
    return problem.mask != "none" and problem.mask_type != "causal_bias" and 0 not in problem.shape("mask")


def _on_meta(placement: Placement, dtype: torch.dtype) -> torch.Tensor:
    buffer = torch.empty(placement.end, dtype=dtype, device="meta")
    return buffer.as_strided(placement.shape, placement.strides, placement.offset)


def alters(guard: Guard, case: Case) -> bool:
    """Returns whether the guard passes on anything but the very arguments that it got. Meta tensors are enough."""
    views = {
        name: _on_meta(placement, torch_dtype(case.problem.dtype_of(name)))
        for name, placement in case.call_placements().items()
        if (name, case.problem.mask_type) != ("mask", "causal_bias")
    }
    tensors, options = [views[name] for name in "qkv"], call_options(case.problem, views.get("mask"))
    passed: list[Any] = []

    def spy(*args: Any, **kwargs: Any) -> Any:
        passed.extend([*args, *kwargs.values()])

    guard(spy)(*tensors, **options)
    return list(map(id, passed)) != list(map(id, [*tensors, *options.values()]))
