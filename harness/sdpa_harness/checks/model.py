"""Checks a whole model. Each of its SDPA calls goes to the backend, and is compared with the float64 reference.

The model first runs on SDPA's MATH backend, to learn its output and which calls it makes. No call is repeated for
further tests, since an extra call would change the model's state.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases import Case, models, noise
from sdpa_cases.models import Runnable
from sdpa_cases.problem import Problem
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.capturing.live_check import LiveCheck, hook_gradients, nonfinite_input, with_own_gradients
from sdpa_harness.capturing.module_names import ModuleNames
from sdpa_harness.checks.calls import KernelRaised, Progress, Setup, as_kernel, wrong_kernel
from sdpa_harness.devices import HOST, device_fault, is_out_of_memory
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.oracle.compare import in_context
from sdpa_harness.results.records import Finding, ModelRun, round_for_storage


class BuiltModel(NamedTuple):
    runnable: Runnable
    under_math: Tensor
    calls: list[Case]


@functools.lru_cache(maxsize=64)  # The models are small, and planning builds them all.
def built_model(problem: Problem, device: torch.device) -> BuiltModel | str:
    """Returns the model, or the reason why there is none."""
    calls: list[Case] = []
    collect = functools.partial(_on_math, visit=lambda call: calls.append(describe(call).case))
    try:
        runnable = models.build(problem, device)
        with torch.no_grad(), intercepting(collect):
            under_math = runnable.run().cpu().double()
    except ImportError as error:
        return f"needs pip install 'sdpa-harness[models]'. {one_line(error)}"
    except Exception as error:
        if is_out_of_memory(error) or device_fault(device):
            raise
        if device != HOST:  # The model has already run on the CPU, during planning.
            return f"the model does not run under MATH on {device}. {one_line(error)}"
        raise UsageError(f"{Case(problem).id} does not run under MATH: {one_line(error)}") from None
    if not calls:
        return "this model makes no SDPA call here"
    return BuiltModel(runnable, under_math, list(dict.fromkeys(calls)))


def calls_in_model(problem: Problem) -> list[Case]:
    """Returns the calls of a run on the host, since a fault of the device would end the planning."""
    model = built_model(problem, HOST)
    return [] if isinstance(model, str) else model.calls


def visit_calls(problem: Problem, device: torch.device, visit: Callable[[Call], None]) -> None:
    """Runs a model that is known to run here under MATH, and passes each of its calls to `visit`."""
    model = built_model(problem, device)
    assert not isinstance(model, str)
    with torch.set_grad_enabled(bool(problem.grads)), intercepting(functools.partial(_on_math, visit=visit)):
        model.runnable.run()


def _on_math(call: Call, visit: Callable[[Call], None] = lambda call: None) -> Tensor:
    visit(call)
    with sdpa_kernel(SDPBackend.MATH):
        return call.run()


def grad_of_output(problem: Problem, out: Tensor) -> Tensor:
    return torch.from_numpy(noise.normal("grad_out", problem.seed, out.shape)).float().to(out)


def check_model(setup: Setup, progress: Progress) -> None:
    problem = setup.case.problem
    model = built_model(problem, setup.device)
    if isinstance(model, str):
        progress.result.declined = model
        return
    router, progress.ratio = _Router(setup, progress), 0.0
    with progress.on_exception(lambda: router.writes):
        with torch.set_grad_enabled(bool(problem.grads)), intercepting(router.forward):
            out = model.runnable.run()
        if problem.grads and router.accepted:
            router.backward(out, dict(model.runnable.model.named_parameters()))
    progress.findings += router.writes
    progress.result.kernel = "+".join(sorted(router.kernels)) or None
    if not router.accepted:
        progress.result.declined = router.refusals[0]
    error = out.detach().cpu().double() - model.under_math
    difference = round_for_storage(float(error.abs().max() / model.under_math.abs().max()))
    progress.details["model"] = ModelRun(calls=router.accepted, declined=len(router.refusals), difference=difference)


class _Router:
    """Sends each of a model's calls to the backend, and judges it as it happens."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        assert isinstance(setup.backend, SdpaBackend)
        self._setup, self._backend, self._progress, self._modules = setup, setup.backend, progress, ModuleNames()
        self._with_gradients: list[Call] = []  # The backward could write to the inputs of these calls.
        self.accepted = 0
        self.refusals: list[str] = []
        self.kernels: set[str] = set()
        self.writes: list[Finding] = []

    def forward(self, call: Call) -> Tensor:
        """A call that the backend declines or raises on goes to MATH, so that the model can go on."""
        described, module, result = describe(call), self._modules.current(), CallResult()
        backend, guard, problem, progress = self._backend, self._setup.guard, described.case.problem, self._progress

        def with_layer(judged: Described, findings: list[Finding]) -> list[Finding]:
            for finding in findings:
                finding.module, finding.call, finding.kernel = module, judged.case.id, result.kernel
            return findings

        def record(judged: Described, findings: list[Finding], ratio: float) -> None:
            progress.ratio = max(progress.ratio or 0.0, ratio)
            progress.findings += with_layer(judged, findings)

        if nonfinite_input(described.values):  # The NaN or infinity comes from an earlier call, already reported.
            return _on_math(call)
        check, aliased = LiveCheck(described, self._setup.conventions(problem), record), with_own_gradients(call)
        attention, watch = backend.attention(result, problem), InputWatch.of_storages(aliased.tensors)
        with self._as_kernel("forward") as attempt:
            if unsupported := backend.support.first_unsupported(problem):
                raise Declined(f"declares no support for {unsupported}")
            out = aliased.run(guard(attention) if guard else attention)
        if attempt.declined is not None:
            self.refusals.append(attempt.declined)
            return _on_math(call)
        self.accepted += 1
        self.writes += with_layer(described, watch.findings())
        if attempt.findings:
            record(described, attempt.findings, math.inf)
            return _on_math(call)
        if result.kernel:
            self.kernels.add(result.kernel)
        record(described, wrong_kernel(backend, result), 0)
        if not check.forward(out):
            return _on_math(call)
        hook_gradients(aliased, out, check.start_backward, check.gradient)
        if call.needs_grad:
            self._with_gradients.append(call)
        if call.needs_grad and not out.requires_grad:
            if backend.support.gradients:
                record(described, [Finding("type", "out has no gradient", tensor="out")], math.inf)
            progress.result.declined = "its output has no gradient"
        return out

    def backward(self, out: Tensor, parameters: dict[str, Tensor]) -> None:
        watches = [InputWatch.of_storages(call.tensors) for call in self._with_gradients]
        with self._as_kernel("backward") as attempt:
            self._backend.backward(out, parameters, grad_of_output(self._setup.case.problem, out))
        self._progress.findings += attempt.findings
        if attempt.declined is not None:
            self._progress.result.declined = attempt.declined
        for watch in watches:
            self.writes += [in_context(each, "in the backward") for each in watch.findings()]

    @contextlib.contextmanager
    def _as_kernel(self, part: str) -> Iterator[CallResult]:
        """Like `as_kernel`, but an exception that the model can survive becomes a finding of the yielded CallResult."""
        attempt = CallResult()
        try:
            with as_kernel(attempt, self._setup):
                yield attempt
        except KernelRaised as raised:
            if is_out_of_memory(raised.error) or raised.is_fatal:
                raise
            attempt.declined = None  # An error on the device may follow a refusal.
            attempt.findings.append(Finding.of_error("exception", f"the {part} raised ", one_line(raised.error)))
