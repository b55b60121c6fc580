"""Backends that take packed requests: `kernel(query, key, value, out, batch)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sdpa_cases import requests
from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs
from sdpa_cases.values import values
from sdpa_harness.backends.base import Answer, Backend, Declined, Stage
from sdpa_harness.backends.packed_buffers import PackedBuffers
from sdpa_harness.backends.support import Kernel, declaration, declared_support
from sdpa_harness.backends.user import declining
from sdpa_harness.guards.calls import Guard
from sdpa_harness.results.records import Finding

_ATTRIBUTE = "_sdpa_harness_packed"


@dataclass(frozen=True)
class Claims:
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
        setattr(kernel, _ATTRIBUTE, Claims(replay, as_flag("nan_in_unused", nan_in_unused)))
        return kernel

    return declare


def claims_of(kernel: object) -> Claims | None:
    claims: Claims | None = declaration(kernel, _ATTRIBUTE)
    return claims


class PackedBackend(Backend):
    def __init__(self, function: Callable[..., Any], claims: Claims) -> None:
        self._function, self._claims, self.support = function, claims, declared_support(function)
        self.replays_eagerly = getattr(function, "_replays_eagerly", False)

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        return self._function

    def run(self, problem: Problem, inputs: Inputs, guard: Guard | None, answer: Answer, *, interleave: bool) -> None:
        stage = self.stage(problem, inputs, answer)
        stage.load(problem, inputs.views)
        stage.launch()
        stage.collect()

    def stage(self, problem: Problem, inputs: Inputs, answer: Answer) -> "_PackedStage":
        if objection := self._objection(problem):
            raise Declined(objection)
        return _PackedStage(self.kernel(answer, problem), PackedBuffers(problem, inputs.q.device), answer)

    def _objection(self, problem: Problem) -> str | None:
        if not problem.requests:
            return "takes only packed requests"
        replays = {"any": True, "uniform": requests.is_uniform(problem.requests) or problem.flattened}
        lacks = {
            self.support.objection(problem): True,
            "NaN in unused slots": problem.unused == "nan" and not self._claims.nan_in_unused,
            "this replay": problem.is_replay and not replays.get(self._claims.replay),
        }
        return next((f"declares no support for {what}" for what, holds in lacks.items() if what and holds), None)


class _PackedStage(Stage):
    def __init__(self, kernel: Callable[..., Any], buffers: PackedBuffers, answer: Answer) -> None:
        self._kernel, self._buffers, self._answer = kernel, buffers, answer

    def load(self, step: Problem, dense: dict[str, torch.Tensor] | None = None) -> None:
        self._buffers.load(step, dense or values(step))
        self._before = {name: tensor.clone() for name, tensor in self._buffers.inputs().items()}
        if prepare := declaration(self._kernel, "prepare"):
            with declining():
                prepare(self._buffers.batch)

    def launch(self) -> None:
        with declining():
            self._kernel(*self._buffers.tensors.values(), self._buffers.batch)

    def collect(self) -> None:
        self._answer.outputs["out"] = self._buffers.dense_output()
        self._answer.findings = [
            Finding("input_changed", f"the call wrote to {name}", tensor=name)
            for name, tensor in self._buffers.inputs().items()
            if not torch.equal(tensor.view(torch.uint8), self._before[name].view(torch.uint8))
        ]

    def buffers(self) -> dict[str, torch.Tensor]:
        batch = self._buffers.batch
        return {name: each for name, each in (vars(batch) | batch.buffers).items() if isinstance(each, torch.Tensor)}
