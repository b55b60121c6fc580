"""Judges a call on its own tensors, while its program runs."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sdpa_cases.operands.tensors import stored_once
from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.devices import device_fault
from sdpa_harness.oracle.compare import check_form
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.judge import Oracle, Verdict
from sdpa_harness.results.records import Finding

# A listener is called for the forward and each gradient, with the call, the findings and the largest error over budget.
Listener = Callable[[Described, list[Finding], float], None]


def why_unjudged(call: Call, described: Described) -> str | None:
    problem = described.case.problem
    reasons = {
        "it has dropout": call.options.get("dropout_p"),
        "it is empty": problem.is_empty,
        "it is huge": problem.huge,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def nonfinite_input(values: dict[str, Tensor]) -> str | None:
    """Returns the name of an input with NaN or infinity, for which no answer can be judged. A mask may hold -inf."""
    for name, tensor in values.items():
        if not (tensor < math.inf if name == "mask" else tensor.isfinite()).all():
            return name
    return None


def on_backward(out: Tensor, listen: Callable[[Tensor], None]) -> None:
    """Calls `listen` with grad_out as the kernel gets it, after the program's hooks. Vectorized ones are skipped."""
    position = out.output_nr

    def hook(gradients: tuple[Tensor | None, ...]) -> None:
        if (grad_out := gradients[position]) is not None and torch._C._has_storage(grad_out):
            listen(grad_out)

    if out.grad_fn:
        out.grad_fn.register_prehook(hook)


class LiveCall:
    """Judges one call. Make `call`, which has the original's layouts, and pass its output to `judge`."""

    def __init__(self, call: Call, described: Described, conventions: Conventions, listener: Listener) -> None:
        # A tensor may have other uses, and only this call's share of its gradient is judged.
        self.call = call.mapped(lambda tensor: torch.ops.aten.alias(tensor) if tensor.requires_grad else tensor)
        copies = {name: stored_once(view).clone().expand(view.shape) for name, view in described.values.items()}
        self._judge = _Judge(replace(described, values=copies), conventions, listener)

    def report_a_device_fault(self) -> None:
        self._judge.reports_a_fault(self._judge.described, self.call.q.device)

    def judge(self, out: Tensor) -> bool:
        """Judges the output and hooks its gradients. Returns whether it has the right type, shape, dtype and device."""
        judge, learned = self._judge, self.call.learned
        problem, q = judge.described.case.problem, self.call.q
        shape = torch.Size(problem.at_rank(problem.shape("grad_out")))
        if malformed := check_form("out", out, shape, q.dtype, q.device):
            judge.listener(judge.described, [malformed], math.inf)
            return False
        if judge.forward(out) and learned and out.requires_grad:
            on_backward(out, functools.partial(judge.start_backward, learned))
            for name in learned:
                self.call.tensors[name].register_hook(functools.partial(judge.gradient, name))
        return True


class _Judge:
    """Compares a call with the reference. It holds no tensor of the autograd graph, whose hooks hold it in turn."""

    def __init__(self, described: Described, conventions: Conventions, listener: Listener) -> None:
        self.described, self._conventions, self.listener = described, conventions, listener
        self._out, self._differentiated_again = torch.empty(0), False
        self._awaited: dict[str, tuple[Described, Oracle]] = {}

    def forward(self, out: Tensor) -> bool:
        self._out = out.detach().clone().reshape(self.described.case.problem.shape("grad_out"))
        verdict = self._oracle(self.described).judge({"out": self._out}, self._conventions, aggregates=False)
        self.listener(self.described, verdict.findings, verdict.ratio)
        return not verdict.findings

    def start_backward(self, learned: list[str], grad_out: Tensor) -> None:
        self._awaited = {}
        if not self._differentiated_again and grad_out.isfinite().all():  # Loss scaling overflows on purpose.
            described = self.described.with_backward(learned, grad_out)
            self._awaited = dict.fromkeys(learned, (described, self._oracle(described)))
        self._differentiated_again |= torch.is_grad_enabled()  # Later gradients then hold second-order terms.

    def gradient(self, name: str, found: Tensor | None) -> None:
        if name not in self._awaited or found is None:
            return
        described, oracle = self._awaited.pop(name)
        if self.reports_a_fault(described, found.device):
            return
        outputs = {"out": self._out, f"d{name}": found.detach().reshape(described.case.problem.shape(name))}
        verdict = oracle.judge(outputs, self._conventions, aggregates=False)
        if not (verdict.findings and _may_have_overflowed(found, described, verdict)):
            self.listener(described, verdict.findings, verdict.ratio)

    def reports_a_fault(self, described: Described, device: torch.device) -> bool:
        if fault := device_fault(device):  # The tensors' values are lost with the device.
            crash = Finding.of_error("crash", f"left {device} unusable: ", fault)
            self.listener(replace(described, values={}), [crash], math.inf)
        return bool(fault)

    def _oracle(self, described: Described) -> Oracle:
        return Oracle(described.case.problem, self._out.device, given=described.values)


def _may_have_overflowed(gradient: Tensor, described: Described, verdict: Verdict) -> bool:
    """Returns whether loss scaling may explain a non-finite fp16 gradient, by overflow in dP or in a partial sum."""
    if gradient.dtype != torch.float16 or gradient.isfinite().all():
        return False
    dp = math.prod(float(described.values[name].float().norm(dim=-1).max()) for name in ("grad_out", "v"))
    sums = (float(expected.value.abs().max()) for expected in verdict.expectation.tensors.values())
    return max(dp, *sums) > torch.finfo(torch.float16).max / 4
