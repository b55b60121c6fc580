"""Defines the backends that call a user's function, or a library's adapter, on dense tensors."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs
from sdpa_cases.values import feature_keywords
from sdpa_harness.backends import CallResult, Declined, SdpaBackend, declining
from sdpa_harness.backends.declarations import declared_support
from sdpa_harness.backends.sdpa_signature import (
    renamed_parameters,
    signature_of,
    takes_any_keyword,
    with_sdpa_signature,
)
from sdpa_harness.backends.spec import COMPILE_FACTOR, Support
from sdpa_harness.devices import is_out_of_memory
from sdpa_harness.errors import one_line
from sdpa_harness.guards.built_in import Attention, Guard, options_by_name
from sdpa_harness.results.records import Finding


class UserBackend(SdpaBackend):
    def __init__(self, function: Attention, support: Support | None = None) -> None:
        support, signature = support or declared_support(function), signature_of(function)
        support = replace(support, features=tuple(name for name in support.features if name != "fp8_cache"))
        flash_attn, takes_any = bool(support.signature), takes_any_keyword(signature)
        keywords = {*signature.parameters, *renamed_parameters(signature, flash_attn).values()}
        # A kernel may need no keyword for what it declares: it sees GQA in the shapes, or is always causal.
        declared = {"enable_gqa": support.gqa, "is_causal": support.causal_only}
        implied = [
            name for name in declared if declared[name] and name not in keywords and (flash_attn or not takes_any)
        ]
        keywords.update(implied)
        adaptation: dict[str, Any] = {"bshd": support.dim_order == "bshd", "flash_attn": flash_attn, "implied": implied}
        adapted = with_sdpa_signature(function, **adaptation)
        super().__init__(function=adapted, support=support, keywords=None if takes_any else keywords)
        self.adaptation = None if adapted is function else adaptation

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        function, features = self.load_function(), feature_keywords(problem)

        def call(*tensors: Any, **options: Any) -> Any:
            options |= features
            if self.keywords is not None and (unknown := options.keys() - self.keywords):
                raise Declined(f"has no parameter {', '.join(sorted(unknown))}")
            with declining():
                out = function(*tensors, **options)
            if problem.lse:  # If the kernel returns no log-sum-exp, None is recorded and later reported.
                is_pair = isinstance(out, tuple | list) and len(out) == 2
                out, result.outputs["lse"] = out if is_pair else (out, None)
            return out

        return call

    def run(
        self, problem: Problem, inputs: Inputs, guard: Guard | None, result: CallResult, *, interleave: bool
    ) -> None:
        self.require_features(problem)
        # The declared support applies even under a guard (a wrapper), so that guarded and plain runs match up.
        if unsupported := self.support.first_unsupported(problem):
            raise Declined(f"declares no support for {unsupported}")
        try:
            super().run(problem, inputs, guard, result, interleave=interleave)
        except Exception as error:
            # Few kernels are written for unusual calls (such as 3-D or empty inputs), and raising on those is harmless.
            may_raise = problem.unusual_form and self.support.unusual_calls is None
            if not may_raise or isinstance(error, Declined) or is_out_of_memory(error):
                raise
            raise Declined(f"raised on {problem.unusual_form}. {one_line(error)}") from error

    def backward(self, out: torch.Tensor, inputs: Inputs, *, retain_graph: bool = False) -> dict[str, Any]:
        if not out.requires_grad and not self.support.gradients:
            raise Declined("its output has no gradient")
        with declining():
            if not _has_reentrant_checkpoint(out):
                return super().backward(out, inputs, retain_graph=retain_graph)
            out.backward(inputs.grad_out, retain_graph=retain_graph)  # torch.autograd.grad refuses such a graph.
        gradients = {}
        for name, leaf in inputs.leaves.items():
            gradients[name], leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, None
        return gradients


def _has_reentrant_checkpoint(out: torch.Tensor) -> bool:
    pending, seen = {out.grad_fn}, set()
    while pending:
        seen.add(node := pending.pop())
        if node:
            if node.name() == "CheckpointFunctionBackward":
                return True
            pending |= {following for following, _ in node.next_functions if following not in seen}
    return False


@dataclass(eq=False)
class LibraryBackend(UserBackend):
    """A built-in backend that reaches another library, or torch's compiler, through an adapter."""

    time_factor: int = field(default=COMPILE_FACTOR, kw_only=True)

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        adapter = super().attention(result, problem)
        has_report = "report" in inspect.signature(self.load_function()).parameters

        def call(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            options = options_by_name(args, kwargs)  # A user's guard may pass them by position.
            report: dict[str, Any] = {}
            if has_report:
                options["report"] = report
            with _without_recompiling():
                out = adapter(query, key, value, **options)
            result.kernel = report.get("kernel") or self.kernel_name(query.device) or result.kernel
            result.outputs |= {name: report.get(name) for name in problem.side_outputs if name != "lse"}
            traced, real = report.get("traced_shape", ((), ()))
            if traced != real:
                message = f"out has the shape {real}, and {traced} when traced"
                result.findings = [Finding("traced_shape", message, "out")]
            return out

        return call

    def backward(self, out: torch.Tensor, inputs: Inputs, *, retain_graph: bool = False) -> dict[str, Any]:
        try:
            with _without_recompiling():
                return super().backward(out, inputs, retain_graph=retain_graph)
        except RuntimeError as error:
            if "NotImplementedError" not in str(error):  # torch.compile wraps it in a RuntimeError.
                raise
            raise Declined(one_line(error)) from None


@contextlib.contextmanager
def _without_recompiling() -> Iterator[None]:
    """Keeps gradients on, and deterministic mode off unless it is strict. Toggling either makes Dynamo recompile."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(before == (True, False), warn_only=False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
