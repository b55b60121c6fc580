"""Answers what planning has to ask torch: which backends there are, and which cases each guard would alter."""

from collections.abc import Collection, Sequence
from importlib import metadata

import torch

from sdpa_cases import Case
from sdpa_cases.suites import COVERING
from sdpa_harness import guards
from sdpa_harness.backends import registry
from sdpa_harness.backends.base import Backend
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.backends.families import registries
from sdpa_harness.backends.fitting import Fit, fit
from sdpa_harness.backends.kernel_choice import require_chosen_kernels
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.checks.check import Target
from sdpa_harness.checks.loading import load_backend
from sdpa_harness.devices import like_devices
from sdpa_harness.errors import UsageError
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.results.backend_names import registry_of
from sdpa_harness.runner.code_digest import code_digest
from sdpa_harness.runner.guard_plan import guarded_cases
from sdpa_harness.runner.messages import BackendFacts, Survey, SurveyRequest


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
