"""Defines a backend, which is anything that computes attention, and the interface through which tests call it."""

import contextlib
import functools
import importlib.util
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu

from sdpa_cases import Case
from sdpa_cases.features import KEYWORDS
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs, write
from sdpa_harness.backends.spec import BackendSpec
from sdpa_harness.errors import message_of
from sdpa_harness.guards.built_in import Attention, Guard
from sdpa_harness.results.records import Finding


class Declined(Exception):
    """The backend does not support this call. The message is its reason."""


@contextlib.contextmanager
def declining() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise Declined(message_of(error) or "raised NotImplementedError") from error


@dataclass
class CallResult:
    """The results of one call of a backend. It is filled in during the call, so it survives an exception."""

    outputs: dict[str, Any] = field(default_factory=dict)  # The keys include out, lse and the gradients, such as dq.
    kernel: str | None = None  # The name of the kernel that really ran, if it can be observed.
    arguments: Hashable = None  # These are the arguments that torch's SDPA got, without their values, if known.
    declined: str | None = None  # This is the reason, if the call or its backward was declined.
    findings: list[Finding] = field(default_factory=list)  # These are errors that the backend itself detected.
    records_kernel: bool = (
        True  # Whether to record the kernel with a dispatch mode. False if the kernel is already known.
    )


class StaticCall:
    """A call on static buffers, which a CUDA graph captures once and replays with new values at each step."""

    def __init__(self, inputs: Inputs, kernel: Callable[..., Any]) -> None:
        self._inputs, self._kernel = inputs, kernel

    def load(self, step: Problem) -> None:
        """Writes a step's values into the buffers, and does any work on the host, which a graph cannot capture."""
        for name, view in self._inputs.views.items():
            write(step, name, view)

    def launch(self) -> None:
        """Launches the work that a graph captures."""
        self._kernel()

    def collect(self) -> None:
        """Puts the step's outputs into the result. By default they are already there, and a replay overwrites them."""

    def buffers(self) -> dict[str, torch.Tensor]:
        """Returns the backend's own buffers, whose addresses must not change between steps."""
        return {}


class Backend(BackendSpec, ABC):
    """A BackendSpec plus the code that calls the kernel. There is a subclass for each calling convention."""

    def why_unavailable(self, device: torch.device) -> str | None:
        for package in self.packages:
            if self.extra and not importlib.util.find_spec(package):
                return f"needs {package}: pip install 'sdpa-harness[{self.extra}]'"
        if self.oldest_torch and torch.__version__ < self.oldest_torch:
            return f"needs torch {self.oldest_torch} or later"
        return self.why_unusable(device)

    def load_function(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.function_name) if self.function is None else self.function

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        """Returns whether the backend is known to hold the whole score matrix in memory."""
        return False

    @abstractmethod
    def run(
        self, problem: Problem, inputs: Inputs, guard: Guard | None, result: CallResult, *, interleave: bool
    ) -> None:
        """Computes the problem's outputs into `result`, or raises Declined.

        `guard` is a workaround that wraps the call. With `interleave`, a second forward with other values runs between
        the forward and the backward, as a model's next layer would.
        """

    def require_features(self, problem: Problem) -> None:
        if problem.is_packed and not self.is_packed:
            raise Declined("takes no packed requests; a kernel that does is marked with @sdpa_harness.packed")
        for feature in problem.features:
            if feature not in self.support.features:
                if feature in KEYWORDS and (self.is_packed or self.function is not None):
                    raise Declined(f"has no parameter {' and '.join(KEYWORDS[feature])}")
                raise Declined(f"has no {feature}")

    def repeater(self, problem: Problem, inputs: Inputs, guard: Guard | None) -> Callable[[], dict[str, Any]]:
        """Returns a function that repeats a call which has succeeded, with as little overhead as possible."""

        def again() -> dict[str, Any]:
            result = CallResult(records_kernel=False)
            self.run(problem, inputs, guard, result, interleave=False)
            return result.outputs

        return again

    def prepare_static_call(self, problem: Problem, inputs: Inputs, result: CallResult) -> StaticCall:
        """Prepares the call for a CUDA graph. Raises Declined unless the backend declares support for replay."""
        self.require_features(problem)
        if self.support.replay == "nothing":
            raise Declined("declares no support for replay")
        return StaticCall(inputs, lambda: self.run(problem, inputs, None, result, interleave=False))


class SdpaBackend(Backend):
    """A backend with the signature of `F.scaled_dot_product_attention`, differentiated by autograd."""

    @abstractmethod
    def attention(self, result: CallResult, problem: Problem) -> Attention:
        """Returns the attention function, which records in `result` what it observes. A guard may wrap it."""

    def uninstrumented(self, problem: Problem) -> contextlib.AbstractContextManager[Attention]:
        """Returns a context manager that yields the attention function without instrumentation, for timing."""
        return contextlib.nullcontext(self.attention(CallResult(), problem))

    def run(
        self, problem: Problem, inputs: Inputs, guard: Guard | None, result: CallResult, *, interleave: bool
    ) -> None:
        self.require_features(problem)
        attention: Attention = functools.partial(self.attention(result, problem), **inputs.per_head)
        if guard:
            attention = guard(attention)
        if problem.autograd == "func" and inputs.grad_out is not None:
            _differentiate_functionally(attention, inputs, result)
            return
        # With pin_memory, save_on_cpu saves contiguous copies, so the backward sees other strides than the forward.
        with save_on_cpu(pin_memory=True) if problem.autograd == "save_on_cpu" else contextlib.nullcontext():
            out = result.outputs["out"] = attention(inputs.q, inputs.k, inputs.v, **inputs.options)
        # A guard corrects only `out`, so other outputs, such as lse, are dropped under a guard.
        first = {"out": out} if guard else dict(result.outputs)
        result.outputs = dict(first)
        if inputs.grad_out is not None and isinstance(out, torch.Tensor) and out.shape == inputs.grad_out.shape:
            if interleave:
                self._call_as_the_next_layer(attention, inputs)
                result.outputs = first
            result.outputs.update(self.backward(out, inputs))

    def _call_as_the_next_layer(self, attention: Attention, inputs: Inputs) -> None:
        tensors = _negated(inputs.q), inputs.k, _negated(inputs.v)
        with contextlib.suppress(Declined):
            attention(*tensors, **inputs.options)
        plainer = {name: given for name, given in inputs.options.items() if name not in ("is_causal", "scale")}
        if not self.name and len(plainer) < len(inputs.options):  # A user's kernel may keep these in a global.
            with contextlib.suppress(Exception):  # It need not support that call.
                attention(*tensors, **plainer)

    def backward(self, out: torch.Tensor, inputs: Inputs, *, retain_graph: bool = False) -> dict[str, Any]:
        if not out.requires_grad:
            return dict.fromkeys(inputs.leaves)
        # Unlike .backward(), this returns each gradient as the kernel made it.
        leaves = list(inputs.leaves.values())
        gradients = torch.autograd.grad(out, leaves, inputs.grad_out, retain_graph, materialize_grads=True)
        return dict(zip(inputs.leaves, gradients, strict=True))


def _negated(view: torch.Tensor) -> torch.Tensor:
    """Returns the negated values with the same strides. `-view` may change them, and so hit a different bug."""
    memory = view.detach().as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0)
    return (-memory).as_strided(view.shape, view.stride(), view.storage_offset()).requires_grad_(view.requires_grad)


def _differentiate_functionally(attention: Attention, inputs: Inputs, result: CallResult) -> None:
    def of_leaves(leaves: dict[str, torch.Tensor]) -> torch.Tensor:
        options = dict(inputs.options)
        if "dmask" in leaves:
            options["attn_mask"] = leaves["dmask"].expand(options["attn_mask"].shape)
        return attention(*(leaves.get(f"d{name}", getattr(inputs, name)) for name in "qkv"), **options)

    result.outputs["out"], vjp, *_ = torch.func.vjp(
        of_leaves, {name: leaf.detach() for name, leaf in inputs.leaves.items()}
    )
    result.outputs.update(vjp(inputs.grad_out, create_graph=False)[0])
