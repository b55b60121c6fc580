"""One check of a model: each of its SDPA calls goes to the backend and is judged on its own tensors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases import Case, models, noise
from sdpa_cases.models.setting import Runnable
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.capturing.live import LiveCall, nonfinite_input
from sdpa_harness.capturing.places import Places
from sdpa_harness.devices import HOST, device_fault, is_out_of_memory
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.guards.calls import Guard
from sdpa_harness.results.records import Finding, ModelRun, Result, Status
from sdpa_harness.runner.calls import KernelRaised, as_kernel, conventions_of
from sdpa_harness.runner.examination import wrong_kernel
from sdpa_harness.runner.messages import Check


@dataclass(frozen=True)
class _Model:
    runnable: Runnable
    under_math: Tensor
    calls: list[Case]


@functools.lru_cache(maxsize=64)  # they are small, and planning builds them all
def _model(problem: Problem, device: torch.device) -> _Model | str:
    """Or why there is none."""
    calls = []

    def on_math(call: Call) -> Tensor:
        calls.append(describe(call).case)
        return _on_math(call)

    try:
        runnable = models.build(problem, device)
        with torch.no_grad(), intercepting(on_math):
            under_math = runnable.run().cpu().double()
    except ImportError as error:
        return f"needs pip install 'sdpa-harness[models]'. {one_line(error)}"
    except Exception as error:
        if is_out_of_memory(error) or device_fault(device):
            raise
        if device != HOST:  # It has run on the host, when the run was planned.
            return f"the model does not run under MATH on {device}. {one_line(error)}"
        raise UsageError(f"{Case(problem).id} does not run under MATH: {one_line(error)}") from None
    return _Model(runnable, under_math, list(dict.fromkeys(calls))) if calls else "this model makes no SDPA call here"


def calls_in_model(problem: Problem) -> list[Case]:
    """From a run on the host, since a fault of the device would end the planning."""
    model = _model(problem, HOST)
    return [] if isinstance(model, str) else model.calls


def visit_calls(problem: Problem, device: torch.device, visit: Callable[[Call], None]) -> None:
    """Runs a model that is known to run here under MATH, and shows each of its calls to `visit`."""

    def on_math(call: Call) -> Tensor:
        visit(call)
        return _on_math(call)

    model = _model(problem, device)
    assert not isinstance(model, str)
    with torch.set_grad_enabled(bool(problem.grads)), intercepting(on_math):
        model.runnable.run()


def _on_math(call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return call.on()


def run_model_check(
    check: Check, backend: SdpaBackend, guard: Guard | None, device: torch.device, notify: Callable[[object], None]
) -> Result:
    model = _model(check.case.problem, device)
    if isinstance(model, str):
        return check.result(status="unsupported", reason=model)
    router = _Router(check, backend, guard, device, notify)
    with torch.set_grad_enabled(bool(check.case.problem.grads)), intercepting(router):
        out = model.runnable.run()
    if check.case.problem.grads and router.taken:
        router.backward(model.runnable, out)
    if not router.findings and (not router.taken or router.backward_declined):
        return check.result(status="unsupported", reason=router.backward_declined or router.declined[0])
    difference = float((out.detach().cpu().double() - model.under_math).abs().max() / model.under_math.abs().max())
    kinds = {finding.kind for finding in router.findings}
    status: Status = "fail" if kinds - {"exception"} else "error" if kinds else "pass"
    return check.result(
        status=status,
        findings=router.findings,
        kernel="+".join(sorted(router.kernels)) or None,
        ratio=_stored(router.ratio),
        model=ModelRun(calls=router.taken, declined=len(router.declined), difference=_stored(difference)),
    )


def grad_of_output(problem: Problem, out: Tensor) -> Tensor:
    return torch.from_numpy(noise.normal("grad_out", problem.seed, out.shape)).float().to(out)


def _stored(figure: float) -> float | None:
    return float(f"{figure:.4g}") if math.isfinite(figure) else None


class _Router:
    """A call that the backend declines or raises on goes to MATH, so that the model can go on."""

    def __init__(
        self,
        check: Check,
        backend: SdpaBackend,
        guard: Guard | None,
        device: torch.device,
        notify: Callable[[object], None],
    ) -> None:
        self._check, self._backend, self._guard, self._device, self._notify = check, backend, guard, device, notify
        self._places = Places()
        self.findings: list[Finding] = []
        self.declined: list[str] = []
        self.backward_declined: str | None = None
        self.kernels: set[str] = set()
        self.taken, self.ratio = 0, 0.0

    def __call__(self, call: Call) -> Tensor:
        described, module, answer = describe(call), self._places.current(), Answer()

        def hear(judged: Described, findings: list[Finding], ratio: float) -> None:
            self.ratio = max(self.ratio, ratio)
            for finding in findings:
                finding.module, finding.call, finding.kernel = module, judged.case.id, answer.kernel
            self.findings += findings

        if nonfinite_input(described.values):  # from a call that has been blamed
            return _on_math(call)
        problem = described.case.problem
        live = LiveCall(call, described, conventions_of(self._backend, self._guard, problem), hear)
        attention = self._backend.attention(answer, problem)
        try:
            if objection := self._backend.support.objection(problem):
                raise Declined(f"declares no support for {objection}")
            with self._timed():
                out = live.call.on(self._guard(attention) if self._guard else attention)
        except Declined as refusal:
            self.declined.append(str(refusal))
            return _on_math(call)
        except _Raised as raised:
            self.taken += 1
            hear(described, [Finding("exception", f"the forward raised {raised}")], math.inf)
            return _on_math(call)
        self.taken += 1
        self.kernels |= {answer.kernel} if answer.kernel else set()
        hear(described, wrong_kernel(self._backend, answer), 0)
        if not live.judge(out):
            return _on_math(call)
        if call.learned and not out.requires_grad:
            if self._backend.support.gradients:
                hear(described, [Finding("type", "out has no gradient", tensor="out")], math.inf)
            self.backward_declined = "its output has no gradient"
        return out

    def backward(self, runnable: Runnable, out: Tensor) -> None:
        grad_out = grad_of_output(self._check.case.problem, out)
        try:
            with self._timed():
                self._backend.backward(out, dict(runnable.model.named_parameters()), grad_out)
        except Declined as refusal:
            self.backward_declined = str(refusal)
        except _Raised as raised:
            self.findings.append(Finding("exception", f"the backward raised {raised}"))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        answer = Answer()
        try:
            with as_kernel(answer, self._device, self._notify):
                yield
        except KernelRaised as raised:
            if is_out_of_memory(raised.error) or raised.ends_the_process(self._device):
                raise
            raise _Raised(one_line(raised.error)) from None
        if answer.declined is not None:
            raise Declined(answer.declined)


class _Raised(Exception):
    """The kernel raised, and the device can still be used."""
