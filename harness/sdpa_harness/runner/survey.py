"""Answers what planning has to ask torch: which backends there are, and which cases each guard would alter."""

from collections.abc import Collection
from importlib import metadata

import torch

from sdpa_harness import guards
from sdpa_harness.backends import registry
from sdpa_harness.backends.base import Backend
from sdpa_harness.backends.environment import describe_environment, require_chosen_kernels
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.checks.check import Target
from sdpa_harness.checks.loading import load_backend
from sdpa_harness.devices import like_devices
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.runner.code_digest import code_digest
from sdpa_harness.runner.guard_plan import guarded_cases
from sdpa_harness.runner.messages import BackendFacts, Survey, SurveyRequest


def survey(request: SurveyRequest, device: torch.device, modules: Collection[str]) -> Survey:
    """Returns the survey. `modules` are those that loading the request's backends and guards has imported."""
    backends = registry.for_suite(request.backends_of_suite) if request.backends_of_suite else {}
    backends |= {target.name: load_backend(target) for target in request.backends}
    chosen = list(map(Target, guards.BUILT_IN) if request.guards is None else request.guards)
    own = [part for name in (*backends, *(each.name for each in chosen)) for part in name.split("+") if ":" in part]
    restore_switches(None)  # The environment is recorded as the checks have it.
    require_chosen_kernels(device)
    environment = describe_environment(device)
    packages = {package for backend in backends.values() for package in backend.packages}
    environment.details |= _versions(packages) if packages else {}
    return Survey(
        environment,
        backends={name: _facts(backend, device) for name, backend in backends.items()},
        built_in_backends=list(registry.BUILT_IN),
        guarded_cases=guarded_cases([target.name for target in chosen], request.cases, device),
        reference=reference_fingerprints(),
        devices=len(like_devices(device)),
        code=code_digest(own, modules if own else ()),
    )


def _facts(backend: Backend, device: torch.device) -> BackendFacts:
    return BackendFacts(
        description=backend.description,
        why_unavailable=backend.why_unavailable(device),
        suites=backend.suites,
        is_packed=backend.is_packed,
        chooses_a_kernel=backend.chooses_a_kernel,
        takes_every_call=backend.takes_every_call,
        conventions=backend.support.conventions.departures(),
    )


def _versions(packages: set[str]) -> dict[str, str]:
    """Returns versions from metadata, since an import would fix whether Triton interprets. Distribution names vary."""
    distributions = metadata.packages_distributions()
    return {name: metadata.version(distributions[name][0]) for name in sorted(packages & distributions.keys())}
