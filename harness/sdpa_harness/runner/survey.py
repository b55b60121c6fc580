"""What planning has to ask torch: which backends there are, and which cases each guard would alter."""

from collections.abc import Collection
from importlib import metadata

import torch

from sdpa_harness import guards
from sdpa_harness.backends import LIBRARIES
from sdpa_harness.backends.environment import describe_environment, require_chosen_kernels
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.devices import like_devices
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.runner.code_digest import code_digest
from sdpa_harness.runner.guard_plan import guarded_cases
from sdpa_harness.runner.loading import load_backend
from sdpa_harness.runner.messages import Survey, SurveyRequest, Target


def survey(request: SurveyRequest, device: torch.device, modules: Collection[str]) -> Survey:
    """`modules` are those that loading the request's backends and guards has imported."""
    backends = {target.name: load_backend(target) for target in request.backends}
    chosen = list(map(Target, guards.BUILT_IN) if request.guards is None else request.guards)
    own = [part for name in (*backends, *(each.name for each in chosen)) for part in name.split("+") if ":" in part]
    restore_switches(None)  # as the checks have them
    require_chosen_kernels(device)
    environment = describe_environment(device)
    packages = {package for name in backends.keys() & LIBRARIES.keys() for package in LIBRARIES[name].packages}
    environment.details |= _versions(packages) if packages else {}
    return Survey(
        environment,
        unavailable={name: why for name, backend in backends.items() if (why := backend.why_unavailable(device))},
        conventions={
            name: how for name, backend in backends.items() if (how := backend.support.conventions.departures())
        },
        guarded_cases=guarded_cases([target.name for target in chosen], request.cases, device),
        reference=reference_fingerprints(),
        devices=len(like_devices(device)),
        code=code_digest(own, modules if own else ()),
    )


def _versions(packages: set[str]) -> dict[str, str]:
    """Without importing them, which would settle whether Triton interprets. onnxruntime comes under several names."""
    distributions = metadata.packages_distributions()
    return {name: metadata.version(distributions[name][0]) for name in sorted(packages & distributions.keys())}
