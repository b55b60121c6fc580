"""Sends SDPA calls to the backend that a capture forces. A call that it declines goes to torch's own choice."""

import contextlib

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.backends.families.torch_sdpa import TorchBackend
from sdpa_harness.backends.registry import BUILT_IN
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import audience, compiler, opaque
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.sighting import Sighting
from sdpa_harness.checks.check import Target
from sdpa_harness.checks.loading import load_backend
from sdpa_harness.errors import UsageError
from sdpa_harness.oracle.conventions import Conventions


def backend_to_force(name: str) -> SdpaBackend:
    if not isinstance(backend := load_backend(Target(name)), SdpaBackend):
        raise UsageError(f"{name} takes packed requests, so it cannot stand in for SDPA")
    return backend


def _forced_name() -> str | None:
    return next((each.settings.backend for each in reversed(audience.recorders) if each.settings.backend), None)


def traced(call: Call) -> Tensor:
    """The compiler knows torch's own kernels. Any other is kept from it, as one operator."""
    if not (name := _forced_name()) or not compiler.STAYS_COMPILED or torch.compiler.is_exporting():
        return call.on()
    if not isinstance(backend := BUILT_IN.get(name), TorchBackend):
        return opaque.attention(call)
    with contextlib.suppress(Declined), backend.forcing():
        return call.on()
    return call.on()


def eager(call: Call) -> Tensor:
    """Raises NotTaken if no backend is forced, or if it declines."""
    if not (name := _forced_name()):
        raise audience.NotTaken
    with audience.quietly():
        backend = backend_to_force(name)
        try:
            problem = describe(call).case.problem
        except CaseError:
            raise audience.NotTaken from None
        conventions = backend.support.conventions
        means_another = problem.causal and problem.q_len != problem.kv_len and conventions.causal != "top_left"
        if means_another or backend.why_unavailable(call.q.device) or backend.support.objection(problem):
            raise audience.NotTaken

    def run(call: Call) -> Tensor:
        try:
            with audience.deaf():
                return call.on(backend.attention(Answer(watched=False), problem))
        except Declined:
            raise audience.NotTaken from None

    is_math = backend.forced_kernel == "math"
    conventions = Conventions(precision=audience.matmul_precision(call.q)) if is_math else conventions
    return audience.attend(Sighting(call, name, conventions=conventions, again=run), run, fused=not is_math)
