"""Sends each SDPA call of a running model to the backend, and compares it with the float64 reference as it happens."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.backends.torch_kernels import BY_NAME, why_not_faster
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.hooks import hidden_from_program, is_plain, matmul_conventions
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import (
    DropoutProbe,
    LiveCheck,
    check_dropout_rate,
    hook_gradients,
    nonfinite_input,
    with_own_gradients,
)
from sdpa_harness.checks.calls import KernelRaised, Progress, Setup, as_kernel, wrong_kernel
from sdpa_harness.devices import device_fault, is_out_of_memory
from sdpa_harness.errors import message_of
from sdpa_harness.models.isolation import original_torch
from sdpa_harness.models.on_math import enabled_kernels, on_math
from sdpa_harness.models.reference import Reference
from sdpa_harness.models.tracing import Trace, trace
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.oracle.compare import in_context
from sdpa_harness.results.records import Finding, Layer, round_for_storage


class Router:
    """Makes one run of a model. A call that the backend declines or raises on goes to MATH, so the model can go on."""

    def __init__(self, setup: Setup, progress: Progress, reference: Reference) -> None:
        assert isinstance(setup.backend, SdpaBackend)
        self.setup, self.backend, self.progress, self.reference = setup, setup.backend, progress, reference
        self.accepted = self.largest_scores = 0
        self.refusals: list[str] = []
        self.layers: dict[str, Layer] = {}
        self.kernels: set[str] = set()
        self.fault: Exception | None = None  # The harness has raised this, and the model may have caught it.
        self.is_in_backward = False

    def run(self) -> Trace:
        """Returns what the model computed, or nothing if the kernel made it raise."""
        progress, found = self.progress, Trace()
        progress.ratio = 0.0
        try:
            found = trace(self.reference.model, self._attend, self.reference.layers)
        except (Exception, SystemExit) as error:
            if not self.fault:
                self._model_raised(error)
        finally:
            self.setup.timer.end_call()
            progress.result.kernel = "+".join(sorted(self.kernels)) or None
        if self.fault:
            raise self.fault
        if self.refusals and not self.accepted:
            progress.result.declined = self.refusals[0]
        return found

    def _model_raised(self, error: BaseException) -> None:
        """The same model has run on MATH, so the cause is the kernel's backward or its output."""
        progress, is_fatal = self.progress, bool(device_fault(self.setup.device))
        if is_fatal or is_out_of_memory(error):
            raise KernelRaised(error, progress.result, self.setup.case, is_fatal=is_fatal) from None
        if self.is_in_backward and isinstance(error, NotImplementedError | Declined):
            progress.result.declined = message_of(error) or "raised NotImplementedError"
        elif self.is_in_backward or not (progress.findings or progress.result.declined):
            part = "backward" if self.is_in_backward else "model"
            progress.findings.append(Finding.of_exception(part, error))

    @contextlib.contextmanager
    def as_harness(self) -> Iterator[None]:
        """Marks the harness's work inside the model's run. The rest of a backward is timed as the kernel's."""
        self.setup.timer.end_call()
        try:
            with original_torch():
                yield
        except Exception as error:
            self.fault = self.fault or error
            raise
        if self.is_in_backward:
            self.setup.timer.start_call()

    def _attend(self, call: Call, name: str) -> Tensor:
        out = None
        with self.as_harness():
            layer = self.layers.setdefault(name, Layer(name))
            layer.calls += 1
            self.largest_scores = max(self.largest_scores, 0 if call.q.is_nested else _count_scores(call))
            try:
                with hidden_from_program():
                    described = _describe_if_judgeable(call)
                    nonfinite = nonfinite_input(described.values)
                if nonfinite:
                    self._report_nonfinite(name, nonfinite)
                else:
                    out = _JudgedCall(self, layer, described).forward(call)
            except CaseError as reason:
                result = self.progress.result  # A call without a verdict is no pass.
                result.declined = result.declined or f"a call of {name} cannot be judged: {reason}"
        return on_math(call) if out is None else out

    def _report_nonfinite(self, layer: str, nonfinite: str) -> None:
        """A kernel may declare that a query without a key gets any answer. NaN there can still ruin the model."""
        if self.reference.plain.has_nonfinite_input:
            raise CaseError(f"its {nonfinite} holds NaN or infinity")
        if not self.progress.findings:
            message = (
                f"{nonfinite} of {layer} holds NaN or infinity, unlike on MATH, so an earlier call has brought it in"
            )
            self.progress.findings.append(Finding("nonfinite", message, "out"))


def backend_for_call(backend: SdpaBackend, reference: Reference) -> SdpaBackend:
    """A forced kernel that the patch has turned off would never get the call, so torch chooses another."""
    switch = "flash" if backend.forced_kernel == "cpu" else backend.forced_kernel
    return BY_NAME["default"] if switch in reference.plain.kernels - enabled_kernels() else backend


def _count_scores(call: Call) -> int:
    return math.prod(call.q.shape[:-1]) * call.k.shape[-2]


def _describe_if_judgeable(call: Call) -> Described:
    if not all(is_plain(each) and not each.is_nested for each in call.tensors.values()):
        raise CaseError("it is made on nested tensors or a tensor subclass")
    described = describe(call)
    if described.case.problem.huge or call.options.get("dropout_p", 0) >= 1:
        raise CaseError("it is huge" if described.case.problem.huge else "it drops every weight")
    return described


class _JudgedCall:
    """Follows one call through its forward and its backward. It holds no tensor of the graph, whose hooks hold it."""

    def __init__(self, router: Router, layer: Layer, described: Described) -> None:
        self._router, self._layer, self._described, self._result = router, layer, described, CallResult()
        self._backend, self._why_not_faster = router.backend, ""
        self._watch: InputWatch | None = None

    def forward(self, call: Call) -> Tensor | None:
        """Returns the backend's output, or None if the model cannot go on with it."""
        router, setup, described = self._router, self._router.setup, self._described
        attention = setup.guard(self._attention) if setup.guard else self._attention
        aliased, dropout_p = with_own_gradients(call), call.options.get("dropout_p", 0.0)
        with hidden_from_program():
            conventions = setup.conventions(described.case.problem, matmul_conventions(call.q).precision)
            self._check = LiveCheck(described, conventions, self._record)
            watch = InputWatch.of_storages(aliased.tensors)
        has_dropout = dropout_p and not described.case.problem.is_empty
        probe = DropoutProbe(call, lambda other: other.run(attention)) if has_dropout else None
        with self._as_kernel() as attempt:
            if unsupported := router.backend.support.first_unsupported_in(described.case):
                raise Declined(f"declares no support for {unsupported}")
            out = aliased.run(attention)
            kept = probe.kept_weights(out) if probe else None
        if attempt.declined is not None:
            router.refusals.append(attempt.declined)
            self._note_kernel("math", f"{setup.check.backend.name}: {attempt.declined}")
            return None
        router.accepted += 1
        if kernel := self._result.kernel:
            router.kernels.add(kernel)
            self._note_kernel(kernel, self._why_not_faster)
        with hidden_from_program():
            self._record(described, attempt.findings + watch.findings(), math.inf if attempt.findings else 0)
            if attempt.findings or not self._judge(out, kept, dropout_p if probe else 0.0):
                return None
        hook_gradients(aliased, out, self._start_backward, self._gradient)
        if call.needs_grad and not out.requires_grad and router.reference.plain.has_backward:
            if router.backend.support.gradients:
                self._record(described, [Finding("type", "out has no gradient", tensor="out")], math.inf)
            router.progress.result.declined = "its output has no gradient"
        if out.requires_grad:  # Through an alias, the watch begins before any hook that the kernel has put on `out`.
            out = torch.ops.aten.alias(out)
            out.register_hook(self._watch_inputs)
        return out

    def _attention(self, *tensors: Any, **options: Any) -> Tensor:
        self._backend = backend_for_call(self._router.backend, self._router.reference)
        out = self._backend.attention(self._result, self._described.case.problem)(*tensors, **options)
        if self._backend.chooses_a_kernel and (kernel := self._result.kernel) and not self._layer.kernels.get(kernel):
            self._why_not_faster = why_not_faster(kernel, *tensors, **options)
        return out

    def _judge(self, out: Tensor, kept: Tensor | None, dropout_p: float) -> bool:
        self._record(self._described, wrong_kernel(self._backend, self._result), 0)
        if dropout_p and kept is None:
            raise CaseError("its dropout cannot be repeated")
        if kept is not None and (finding := check_dropout_rate(kept, self._described, dropout_p)):
            self._record(self._described, [finding], math.inf)
            return False
        return self._check.forward(out, kept, dropout_p)

    def _note_kernel(self, kernel: str, reasons: str) -> None:
        self._layer.kernels[kernel] = self._layer.kernels.get(kernel) or reasons

    def _record(self, judged: Described, findings: list[Finding], ratio: float) -> None:
        progress, layer = self._router.progress, self._layer
        for finding in findings:
            finding.module, finding.call, finding.kernel = layer.name, judged.case.id, self._result.kernel
        progress.findings += findings
        progress.ratio = max(progress.ratio or 0.0, ratio)
        if layer.ratio is not None:
            layer.ratio = round_for_storage(max(layer.ratio, ratio), digits=3)

    def _watch_inputs(self, grad_out: Tensor) -> None:
        self._router.is_in_backward = True
        with self._router.as_harness(), hidden_from_program():
            self._watch = InputWatch.of_storages(self._described.values)

    def _start_backward(self, needs_grad: Sequence[str], grad_out: Tensor) -> None:
        self._router.is_in_backward = True
        with self._router.as_harness(), hidden_from_program():
            self._check.start_backward(needs_grad, grad_out)

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        with self._router.as_harness(), hidden_from_program():
            writes, self._watch = self._watch.findings() if self._watch else [], None
            self._record(self._described, [in_context(each, "in the backward") for each in writes], 0)
            self._check.gradient(name, gradient)

    @contextlib.contextmanager
    def _as_kernel(self) -> Iterator[CallResult]:
        """Like `as_kernel`, but an exception that the model can survive becomes a finding of the yielded CallResult."""
        attempt = CallResult()
        try:
            with as_kernel(attempt, self._router.setup):
                yield attempt
        except KernelRaised as raised:
            if is_out_of_memory(raised.error) or raised.is_fatal:
                raise
            attempt.declined = None  # An error on the device may follow a refusal.
            attempt.findings.append(Finding.of_exception("forward", raised.error))
