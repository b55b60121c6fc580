"""Defines backends that take packed requests, as `kernel(query, key, value, out, batch)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.kinds import requests
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.tensors import Inputs
from sdpa_cases.operands.values import values
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Backend, Declined, Stage
from sdpa_harness.backends.packed_buffers import PackedBuffers
from sdpa_harness.backends.support import Kernel, declaration, declared_support
from sdpa_harness.backends.user import declining
from sdpa_harness.guards.calls import Guard

_ATTRIBUTE = "_sdpa_harness_packed"


@dataclass(frozen=True)
class PackedSupport:
    replay: str = "nothing"
    nan_in_unused: bool = True


def packed(
    *, replay: Literal["any", "uniform", "nothing"] = "nothing", nan_in_unused: bool = True
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel for packed requests: `kernel(query, key, value, out, batch)`, which writes to `out`.

    If it has a method or attribute `prepare`, that is called with the batch before each step, outside any graph.

    Args:
        replay: what a captured call can be replayed on: any split of the tokens, only batches whose requests all have
            the same number of queries, or nothing.
        nan_in_unused: whether it tolerates NaN in unused slots and padding tokens, or only finite junk.
    """
    require_choice("replay", replay, ("any", "uniform", "nothing"))

    def declare(kernel: Kernel) -> Kernel:
        setattr(kernel, _ATTRIBUTE, PackedSupport(replay, as_flag("nan_in_unused", nan_in_unused)))
        return kernel

    return declare


def packed_support_of(kernel: object) -> PackedSupport | None:
    declared: PackedSupport | None = declaration(kernel, _ATTRIBUTE)
    return declared


class PackedBackend(Backend):
    is_packed = True

    def __init__(self, function: Callable[..., Any], declared: PackedSupport) -> None:
        self._function, self._packed_support, self.support = function, declared, declared_support(function)
        self.replays_eagerly = getattr(function, "_replays_eagerly", False)

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        return self._function

    def run(self, problem: Problem, inputs: Inputs, guard: Guard | None, answer: Answer, *, interleave: bool) -> None:
        stage = self.stage(problem, inputs, answer)
        stage.load(problem, inputs.views)
        stage.launch()
        stage.collect()

    def stage(self, problem: Problem, inputs: Inputs, answer: Answer) -> "_PackedStage":
        if not isinstance(problem, PackedProblem):
            raise Declined("takes only packed requests")
        if objection := self._objection(problem):
            raise Declined(objection)
        return _PackedStage(self.kernel(answer, problem), PackedBuffers(problem, inputs.q.device), answer)

    def _objection(self, problem: PackedProblem) -> str | None:
        replays = {"any": True, "uniform": requests.is_uniform(problem.requests) or problem.flattened}
        lacks = {
            self.support.objection(problem): True,
            "NaN in unused slots": problem.unused == "nan" and not self._packed_support.nan_in_unused,
            "this replay": problem.is_replay and not replays.get(self._packed_support.replay),
        }
        return next((f"declares no support for {what}" for what, holds in lacks.items() if what and holds), None)


class _PackedStage(Stage):
    def __init__(self, kernel: Callable[..., Any], buffers: PackedBuffers, answer: Answer) -> None:
        self._kernel, self._buffers, self._answer = kernel, buffers, answer

    def load(self, step: Problem, dense: dict[str, torch.Tensor] | None = None) -> None:
        assert isinstance(step, PackedProblem)
        self._buffers.load(step, dense or values(step))
        self._watch = self._buffers.watch()
        if prepare := declaration(self._kernel, "prepare"):
            with declining():
                prepare(self._buffers.batch)

    def launch(self) -> None:
        with declining():
            self._kernel(*self._buffers.tensors.values(), self._buffers.batch)

    def collect(self) -> None:
        self._answer.outputs["out"] = self._buffers.dense_output()
        self._answer.findings = self._watch.findings()

    def buffers(self) -> dict[str, torch.Tensor]:
        batch = self._buffers.batch
        return {name: each for name, each in (vars(batch) | batch.buffers).items() if isinstance(each, torch.Tensor)}
