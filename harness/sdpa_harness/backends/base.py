"""Defines what the runner needs from a backend, and the adapter that makes one of an SDPA-shaped callable."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu

from sdpa_cases import Case
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.tensors import Inputs, write
from sdpa_cases.problem import Problem
from sdpa_harness.backends.support import Support
from sdpa_harness.guards.calls import Attention, Guard
from sdpa_harness.results.records import Finding


class Declined(Exception):
    """The backend does not take this call. The message is its reason."""


@dataclass
class Answer:
    """What a backend gave. It is filled in as the call proceeds, so that what came before an exception is kept."""

    outputs: dict[str, Any] = field(default_factory=dict)  # The keys include out, lse and the gradients, such as dq.
    kernel: str | None = None  # This is the kernel that really ran, where that can be seen.
    arguments: Hashable = None  # This is all but the values of what torch's SDPA was given, where that is known.
    declined: str | None = None  # This is the reason, if the call or its backward was declined.
    findings: list[Finding] = field(default_factory=list)  # These are faults that only the backend can see.
    watched: bool = True  # False skips watching the dispatcher, once such a call's kernel is known.


class Stage(ABC):
    """One set of buffers that every step of a replay reuses."""

    @abstractmethod
    def load(self, step: Problem) -> None:
        """Write a step's values into the buffers, and do what a graph cannot."""

    @abstractmethod
    def launch(self) -> None:
        """Launch the work that a graph captures."""

    @abstractmethod
    def collect(self) -> None:
        """Put the step's outputs into the answer."""

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the backend's own buffers, whose addresses must not change between steps."""
        return {}


class _DenseStage(Stage):
    def __init__(self, inputs: Inputs, run: Callable[[], None]) -> None:
        self._inputs, self._run = inputs, run

    def load(self, step: Problem) -> None:
        for name, view in self._inputs.views.items():
            write(step, name, view)

    def launch(self) -> None:
        self._run()

    def collect(self) -> None:
        """Do nothing, since every replay writes to the outputs of the captured call."""


class Backend(ABC):
    """Something that computes attention. Other code reads these attributes, and never tests a backend's name."""

    name = description = ""  # Only a built-in backend has these.
    function_name = ""  # A reproduction imports a built-in backend as this `module:function`.
    suites: tuple[str, ...] = ()  # It runs on these without being named.
    runs_by_default = False  # It runs on every suite that has no backends of its own.
    packages: tuple[str, ...] = ()  # A run records their versions.
    support = Support(invalid_calls=True, replay=True)
    forced_kernel: str | None = None
    sdpa_flag: str | None = None  # This member of torch's SDPBackend forces that kernel.
    is_torchs_own = is_packed = chooses_a_kernel = takes_every_call = False
    time_factor = 1  # A backend that compiles gets this many times the timeout.
    replays_eagerly = False
    always_interprets = False  # It turns Triton's interpreter on for its whole process, on a GPU too.

    @property
    def takes(self) -> Support:
        """What it takes without a guard's help. Suites are fitted to this."""
        return self.support

    def why_unavailable(self, device: torch.device) -> str | None:
        return None

    def details(self) -> dict[str, str]:
        """Return what a run records of the code behind it, besides the versions of its packages."""
        return {}

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        """Return whether the backend is known to hold the whole score matrix in memory."""
        return False

    @abstractmethod
    def run(self, problem: Problem, inputs: Inputs, guard: Guard | None, answer: Answer, *, interleave: bool) -> None:
        """Compute the problem's outputs into `answer`, or raise Declined.

        With `interleave`, a forward of other values comes between the forward and the backward, as a model's next
        layer does.
        """

    def require_features(self, problem: Problem) -> None:
        if isinstance(problem, PackedProblem):
            raise Declined("takes no packed requests; a kernel that does is marked with @sdpa_harness.packed")
        if lacking := next((name for name in problem.features if name not in self.support.features), None):
            raise Declined(self.lacks(lacking))

    def lacks(self, feature: str) -> str:
        return f"has no {feature}"

    def repeater(self, problem: Problem, inputs: Inputs, guard: Guard | None) -> Callable[[], dict[str, Any]]:
        """Return a function that makes a call which the backend has taken, with as little else as possible."""

        def again() -> dict[str, Any]:
            self.run(problem, inputs, guard, answer := Answer(watched=False), interleave=False)
            return answer.outputs

        return again

    def stage(self, problem: Problem, inputs: Inputs, answer: Answer) -> Stage:
        """Return the stage for a replay. Raises Declined unless the backend declares support for it."""
        self.require_features(problem)
        if not self.support.replay:
            raise Declined("declares no support for replay")
        return _DenseStage(inputs, lambda: self.run(problem, inputs, None, answer, interleave=False))


class SdpaBackend(Backend):
    """A backend with the signature of `F.scaled_dot_product_attention`, differentiated by autograd."""

    @abstractmethod
    def attention(self, answer: Answer, problem: Problem) -> Attention:
        """Return the callable that a guard wraps."""

    def unwatched(self, problem: Problem) -> contextlib.AbstractContextManager[Attention]:
        """Return a context that gives the same callable without the harness's own work around it, for timing."""
        return contextlib.nullcontext(self.attention(Answer(), problem))

    def run(self, problem: Problem, inputs: Inputs, guard: Guard | None, answer: Answer, *, interleave: bool) -> None:
        self.require_features(problem)
        attention: Attention = functools.partial(self.attention(answer, problem), **inputs.per_head)
        if guard:
            attention = guard(attention)
        if problem.autograd == "func" and inputs.grad_out is not None:
            _differentiate_functionally(attention, inputs, answer)
            return
        # With pin_memory it saves contiguous copies, so the backward sees other strides than the forward.
        with save_on_cpu(pin_memory=True) if problem.autograd == "save_on_cpu" else contextlib.nullcontext():
            out = answer.outputs["out"] = attention(inputs.q, inputs.k, inputs.v, **inputs.options)
        # A guard is responsible for the main output alone.
        first = {"out": out} if guard else dict(answer.outputs)
        answer.outputs = dict(first)
        if inputs.grad_out is not None and isinstance(out, torch.Tensor) and out.shape == inputs.grad_out.shape:
            if interleave:
                with contextlib.suppress(Declined):
                    attention(_negated(inputs.q), inputs.k, _negated(inputs.v), **inputs.options)
                answer.outputs = first
            answer.outputs.update(self.backward(out, inputs.leaves, inputs.grad_out))

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        if not out.requires_grad:
            return dict.fromkeys(leaves)
        # Unlike .backward(), this returns each gradient as the kernel made it.
        gradients = torch.autograd.grad(out, list(leaves.values()), grad_out, allow_unused=True, materialize_grads=True)
        return dict(zip(leaves, gradients, strict=True))


def _negated(view: torch.Tensor) -> torch.Tensor:
    """Return the negated values with the same strides. `-view` has others, which could trigger another fault."""
    memory = view.detach().as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0)
    return (-memory).as_strided(view.shape, view.stride(), view.storage_offset()).requires_grad_(view.requires_grad)


def _differentiate_functionally(attention: Attention, inputs: Inputs, answer: Answer) -> None:
    def of_leaves(leaves: dict[str, torch.Tensor]) -> torch.Tensor:
        options = dict(inputs.options)
        if "dmask" in leaves:
            options["attn_mask"] = leaves["dmask"].expand(options["attn_mask"].shape)
        return attention(*(leaves.get(f"d{name}", getattr(inputs, name)) for name in "qkv"), **options)

    answer.outputs["out"], pull_back, *_ = torch.func.vjp(
        of_leaves, {name: leaf.detach() for name, leaf in inputs.leaves.items()}
    )
    answer.outputs.update(pull_back(inputs.grad_out, create_graph=False)[0])
