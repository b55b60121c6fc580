"""What planning has to ask torch: which backends there are, and which cases each guard would alter."""

from typing import Any

import torch

from sdpa_cases import Case
from sdpa_cases.tensors import call_options
from sdpa_harness import guards
from sdpa_harness.backends.base import Guard
from sdpa_harness.backends.devices import like_devices
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.runner.loading import load_backend, load_guard
from sdpa_harness.runner.messages import Survey, SurveyRequest, Target


def survey(request: SurveyRequest, device: torch.device) -> Survey:
    backends = {target.name: load_backend(target) for target in request.backends}
    valid = [case for case in request.cases if case.problem.invalid == "none"]
    guarded_cases = {}
    for target in map(Target, guards.BUILT_IN) if request.guards is None else request.guards:
        guard = load_guard(target)
        # A user's guard may change anything, so it runs on every case.
        cases = [case for case in valid if target.name not in guards.BUILT_IN or alters(guard, case)]
        guarded_cases[target.name] = frozenset(case.id for case in cases)
    return Survey(
        describe_environment(device),
        unavailable={name: why for name, backend in backends.items() if (why := backend.why_unavailable(device))},
        conventions={
            name: how for name, backend in backends.items() if (how := backend.support.conventions.departures())
        },
        guarded_cases=guarded_cases,
        reference=reference_fingerprints(),
        devices=len(like_devices(device)),
    )


def alters(guard: Guard, case: Case) -> bool:
    """Whether the guard passes on anything but the very arguments that it got. Tensors without data are enough."""
    views = {
        name: torch.empty_strided(placement.shape, placement.strides, device="meta")
        for name, placement in case.call_placements().items()
        if (name, case.problem.mask_type) != ("mask", "causal_bias")
    }
    tensors, options = [views[name] for name in "qkv"], call_options(case.problem, views.get("mask"))
    passed: list[Any] = []

    def spy(*args: Any, **kwargs: Any) -> Any:
        passed.extend([*args, *kwargs.values()])

    guard(spy)(*tensors, **options)
    return list(map(id, passed)) != list(map(id, [*tensors, *options.values()]))
