"""Backends that reach another library, or torch's compiler, through an adapter."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_cases.values import feature_keywords
from sdpa_harness.backends import LIBRARIES
from sdpa_harness.backends.base import Answer, Declined
from sdpa_harness.backends.support import Support
from sdpa_harness.backends.user import UserBackend, declining
from sdpa_harness.errors import one_line
from sdpa_harness.guards.calls import Attention
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding

_COMMON = Support(masks=("causal", "bool", "additive"), dropout=False, unusual_calls=False)
_WINDOWS = ("left", "right", "lengths", "and_causal")
_ONNX = replace(
    _COMMON,
    gradients=False,
    conventions=Conventions(unfused=True),
    features=(
        *(*_WINDOWS, "offset", "softcap", "past", "mask_keys", "merged_heads", "scores", "softmax", "opset"),
        *("rotary", "rotary_dim", "position_ids", "a 1-D mask"),
    ),
)
_XLA = replace(_COMMON, gradients=True, features=(*_WINDOWS, "prescaled"), conventions=Conventions(empty_rows="mean"))
_FLEX = replace(_COMMON, features=(*_WINDOWS, "offset", "softcap"))
_SUPPORT = {
    **dict.fromkeys(("onnx-torch", "onnxruntime", "onnx-reference"), _ONNX),
    "onnx-export": replace(_ONNX, features=("opset",)),
    "xla": _XLA,
    "xla-cudnn": replace(_XLA, conventions=Conventions(empty_rows="undefined")),
    **dict.fromkeys(("flex", "flex-eager"), _FLEX),
    "compiled": _COMMON,
    "inductor-fused": replace(_COMMON, masks=("additive",), gqa=False),
}
COMPILE_FACTOR = 10  # times the timeout


class LibraryBackend(UserBackend):
    time_factor = COMPILE_FACTOR

    def __init__(self, name: str) -> None:
        self._name, self._library = name, LIBRARIES[name]
        self.support = _SUPPORT[name]

    def _adapter(self) -> Any:
        return importlib.import_module(f"sdpa_harness.adapters.{self._library.adapter}")

    def why_unavailable(self, device: torch.device) -> str | None:
        if missing := [name for name in self._library.packages if not importlib.util.find_spec(name)]:
            return f"needs {missing[0]}: pip install 'sdpa-harness[{self._library.extra}]'"
        if torch.__version__ < self._library.oldest_torch:
            return f"needs torch {self._library.oldest_torch} or later"
        if self._name == "xla-cudnn" and (device.type != "cuda" or torch.version.hip):
            return f"needs a CUDA device, and the device is {device}"
        if device.type == "cpu" or self._library.extra is None or self._name == "onnx-torch":
            return None
        if self._library.extra == "jax":
            return (
                None if device.type == "cuda" and self._adapter().has_gpu() else f"JAX has no support for {device} here"
            )
        if self._name == "onnx-reference":
            return f"runs on the device cpu, and the device is {device}"
        return None if self._adapter().runtime_provider(device) else f"onnxruntime has no provider for {device} here"

    def attention(self, answer: Answer, problem: Problem) -> Attention:
        function, features = getattr(self._adapter(), self._library.function), feature_keywords(problem)

        def call(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
            report: dict[str, Any] = {}
            with declining(), _same_switches():
                out: torch.Tensor = function(*tensors, **options, **features, report=report)
            answer.kernel = report.get("kernel")
            answer.outputs |= {name: report.get(name) for name in problem.side_outputs}
            traced, real = report.get("traced_shape", ((), ()))
            if traced != real:
                answer.findings = [
                    Finding("traced_shape", f"out has the shape {real}, and {traced} when traced", "out")
                ]
            return out

        return call

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        try:
            with _same_switches():
                return super().backward(out, leaves, grad_out)
        except RuntimeError as error:
            if "NotImplementedError" not in str(error):  # the compiler wraps it
                raise
            raise Declined(one_line(error)) from None


@contextlib.contextmanager
def _same_switches() -> Iterator[None]:
    """The test for stale memory turns on deterministic mode, for which Dynamo would compile everything again."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
