"""Builds a case's model and runs it under MATH, which tells what it should give and which calls it makes.

The check of a whole model. Each of its SDPA calls goes to the backend, and is judged on its own tensors.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases import Case, models
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.models.setting import Runnable
from sdpa_cases.operands import noise
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.checks.calls import KernelRaised, Setup, as_kernel
from sdpa_harness.checks.procedure import Procedure, Watch, left_out, wrong_kernel
from sdpa_harness.devices import HOST, device_fault, is_out_of_memory
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.oracle.compare import renamed
from sdpa_harness.real_calls.describe import Described, describe
from sdpa_harness.real_calls.intercept import Call, intercepting
from sdpa_harness.real_calls.live import Judge, follow_gradients, nonfinite_input, with_own_gradients
from sdpa_harness.real_calls.places import Places
from sdpa_harness.results.records import Finding, ModelRun, Result, stored_figure


@dataclass(frozen=True)
class BuiltModel:
    runnable: Runnable
    under_math: Tensor
    calls: list[Case]


@functools.lru_cache(maxsize=64)  # they are small, and planning builds them all
def built_model(problem: ModelProblem, device: torch.device) -> BuiltModel | str:
    """Returns the model, or the reason why there is none."""
    calls = []

    def on_math(call: Call) -> Tensor:
        calls.append(describe(call).case)
        return call_on_math(call)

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
    return (
        BuiltModel(runnable, under_math, list(dict.fromkeys(calls))) if calls else "this model makes no SDPA call here"
    )


def calls_in_model(problem: ModelProblem) -> list[Case]:
    """From a run on the host, since a fault of the device would end the planning."""
    model = built_model(problem, HOST)
    return [] if isinstance(model, str) else model.calls


def visit_calls(problem: ModelProblem, device: torch.device, visit: Callable[[Call], None]) -> None:
    """Runs a model that is known to run here under MATH, and shows each of its calls to `visit`."""

    def on_math(call: Call) -> Tensor:
        visit(call)
        return call_on_math(call)

    model = built_model(problem, device)
    assert not isinstance(model, str)
    with torch.set_grad_enabled(bool(problem.grads)), intercepting(on_math):
        model.runnable.run()


def call_on_math(call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return call.on()


def grad_of_output(problem: Problem, out: Tensor) -> Tensor:
    return torch.from_numpy(noise.normal("grad_out", problem.seed, out.shape)).float().to(out)


class _Raised(Exception):
    """The kernel raised, and the device can still be used."""


class Model(Procedure):
    """The model decides when the kernel is called, so each call is watched and judged as it happens."""

    repeatable = no_shared_state = output_kept = dv_sum = weights_sum = hidden_keys = nan_propagates = left_out(
        "The tensors are the model's, and a further call would change its state. A capture of the model tests it."
    )
    no_races = inference = repeatable
    fair_dropout = left_out("These cases have no dropout.")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.backend, SdpaBackend)
        assert isinstance(self.problem, ModelProblem)
        self._backend, self._built = setup.backend, built_model(self.problem, setup.device)
        self._places, self._kernels, self._taken = Places(), set[str](), 0
        self._declined, self._damage = list[str](), list[Finding]()
        self._learning: list[Call] = []  # The backward could write to the inputs of these calls.

    def build(self) -> Iterator[None]:
        if isinstance(self._built, str):
            self.answer.declined = self._built
        else:
            self._model, self.ratio = self._built, 0.0
            yield

    def watch(self) -> Watch:
        return lambda: self._damage

    def call(self) -> None:
        with torch.set_grad_enabled(bool(self.problem.grads)), intercepting(self._route):
            self._out = self._model.runnable.run()
        if self.problem.grads and self._taken:
            self._backward()
        self.answer.kernel = "+".join(sorted(self._kernels)) or None
        self.answer.declined = self.answer.declined if self._taken else self._declined[0]

    @property
    def was_declined(self) -> bool:
        return not self._taken

    def _done_for_each_call(self) -> Any:
        return []

    check_forms = judge = right_kernel = _done_for_each_call

    def annotate(self, result: Result) -> None:
        right = self._model.under_math
        difference = float((self._out.detach().cpu().double() - right).abs().max() / right.abs().max())
        result.model = ModelRun(calls=self._taken, declined=len(self._declined), difference=stored_figure(difference))

    def _route(self, call: Call) -> Tensor:
        """A call that the backend declines or raises on goes to MATH, so that the model can go on."""
        described, module, answer = describe(call), self._places.current(), Answer()
        backend, guard, problem = self._backend, self.setup.guard, described.case.problem

        def placed(judged: Described, findings: list[Finding]) -> list[Finding]:
            for finding in findings:
                finding.module, finding.call, finding.kernel = module, judged.case.id, answer.kernel
            return findings

        def hear(judged: Described, findings: list[Finding], ratio: float) -> None:
            self.ratio = max(self.ratio or 0.0, ratio)
            self.findings += placed(judged, findings)

        if nonfinite_input(described.values):  # It comes from a call that has been blamed.
            return call_on_math(call)
        judge, live = Judge(described, self.setup.conventions(problem), hear), with_own_gradients(call)
        attention, watch = backend.attention(answer, problem), InputWatch.of_storages(live.tensors)
        try:
            if objection := backend.support.objection(problem):
                raise Declined(f"declares no support for {objection}")
            with self._timed():
                out = live.on(guard(attention) if guard else attention)
        except Declined as refusal:
            self._declined.append(str(refusal))
            return call_on_math(call)
        except _Raised as raised:
            hear(described, [Finding.of_error("exception", "the forward raised ", str(raised))], math.inf)
            self._taken += 1
            self._damage += placed(described, watch.findings())
            return call_on_math(call)
        self._taken += 1
        self._damage += placed(described, watch.findings())
        self._kernels |= {answer.kernel} if answer.kernel else set()
        hear(described, list(filter(None, [wrong_kernel(backend, answer)])), 0)
        if not judge.forward(out):
            return call_on_math(call)
        follow_gradients(live, out, judge)
        self._learning += [call] if call.learned else []
        if call.learned and not out.requires_grad:
            if backend.support.gradients:
                hear(described, [Finding("type", "out has no gradient", tensor="out")], math.inf)
            self.answer.declined = "its output has no gradient"
        return out

    def _backward(self) -> None:
        parameters: dict[str, Tensor] = dict(self._model.runnable.model.named_parameters())
        watches = [InputWatch.of_storages(call.tensors) for call in self._learning]
        try:
            with self._timed():
                self._backend.backward(self._out, parameters, grad_of_output(self.problem, self._out))
        except Declined as refusal:
            self.answer.declined = str(refusal)
        except _Raised as raised:
            self.findings.append(Finding.of_error("exception", "the backward raised ", str(raised)))
        self._damage += [renamed(each, each.kind, "in the backward") for watch in watches for each in watch.findings()]

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        answer = Answer()
        try:
            with as_kernel(answer, self.setup):
                yield
        except KernelRaised as raised:
            if is_out_of_memory(raised.error) or raised.ends_the_process(self.setup.device):
                raise
            raise _Raised(one_line(raised.error)) from None
        if answer.declined is not None:
            raise Declined(answer.declined)
