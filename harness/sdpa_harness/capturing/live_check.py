"""Compares an attention call's output and gradients with the float64 reference, while the calling program runs.

The reference uses the call's own tensors. A finding is a fault, such as an error beyond what rounding can explain.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.signals import suppressing_ours
from sdpa_harness.devices import device_fault, device_module
from sdpa_harness.oracle.compare import Oracle, Verdict, check_form
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.dropout import recover_weights, wrong_rate
from sdpa_harness.results.records import Finding

_FAR_BEYOND_ROUNDING = 8  # If one mask's effect is within the allowed error, two masks differ by less than this.

# This is called for the output and each gradient, with the call, the findings and the largest error / allowed error.
OnVerdict = Callable[[Described, list[Finding], float], None]


def nonfinite_input(values: dict[str, Tensor]) -> str | None:
    """Returns the name of an input with NaN or infinity, for which no answer can be judged. A mask may hold -inf."""
    for name, tensor in values.items():
        if not (tensor < math.inf if name == "mask" else tensor.isfinite()).all():
            return name
    return None


def with_own_gradients(call: Call, *, fused: bool = False) -> Call:
    """Returns the call on aliases of its tensors, whose gradients come from this call alone.

    A tensor that is passed more than once must add up its gradients in the same order as without the aliases. Autograd
    starts with the newest alias, a fused kernel returns Q's gradient first, and MATH returns V's first.
    """
    names = call.needs_grad[::-1] if fused else call.needs_grad
    return call.with_tensors(**{name: torch.ops.aten.alias(call.tensors[name]) for name in names})


def hook_gradients(
    call: Call,
    out: Tensor,
    on_grad_out: Callable[[Sequence[str], Tensor], None],
    on_gradient: Callable[[str, Tensor | None], None] | None,
) -> None:
    """Has the backward report grad_out as the kernel gets it, after the program's hooks, and then each gradient."""
    if not (needs_grad := call.needs_grad) or not out.grad_fn:
        return
    position = out.output_nr

    def before(gradients: tuple[Tensor | None, ...]) -> None:
        if (grad_out := gradients[position]) is not None and _has_storage(grad_out):
            on_grad_out(needs_grad, grad_out)

    out.grad_fn.register_prehook(before)
    if on_gradient:
        for name in needs_grad:
            call.tensors[name].register_hook(functools.partial(on_gradient, name))


def _has_storage(tensor: Tensor) -> bool:
    with suppressing_ours(RuntimeError):
        tensor.untyped_storage()
        return True
    return False  # The gradients of a vectorized Jacobian have none.


class LiveCheck:
    """Judges one call. It holds no tensor of the autograd graph, since the graph's hooks refer to this object."""

    def __init__(self, described: Described, conventions: Conventions, on_verdict: OnVerdict) -> None:
        self.described, self._conventions, self._on_verdict = described.copied(), conventions, on_verdict
        self._device = described.values["q"].device
        # Every layer's dropout mask is kept until the backward, so it is packed into bits on the host.
        self._kept_bits: np.ndarray | None = None
        self._dropout_p: float | None = None
        self._out: Tensor | None = None  # This stays None unless the forward is right.
        self._is_second_order = False
        self._awaited: dict[str, tuple[Described, Oracle]] = {}

    def forward(self, out: Tensor, kept: Tensor | None = None, dropout_p: float | None = None) -> bool:
        """Judges the output, given the weights that dropout kept. Returns whether shape, dtype and device are right."""
        described, problem = self.described, self.described.case.problem
        if kept is not None:
            self._kept_bits, self._dropout_p = np.packbits(kept.bool().cpu().numpy()), dropout_p
        dtype = described.values["q"].dtype
        if malformed := check_form("out", out, torch.Size(described.out_shape), dtype, self._device):
            self._on_verdict(described, [malformed], math.inf)
            return False
        if not problem.is_empty:
            out = out.detach().clone().reshape(problem.shape("grad_out"))
            verdict = self._oracle(described).judge({"out": out}, self._conventions, aggregates=False)
            self._out = None if verdict.findings else out
            self._on_verdict(described, verdict.findings, verdict.ratio)
        elif out.any():
            self._on_verdict(described, [Finding("mismatch", "out is not zero, but there is no key", "out")], math.inf)
        else:
            self._on_verdict(described, [], 0.0)
        return True

    def ignored_dropout(self, out: Tensor, dropout_p: float) -> Finding | None:
        """Finds an output that is right for no dropout, where any mask would have moved it far beyond rounding."""
        described, problem = self.described, self.described.case.problem
        outputs = {"out": out.detach().reshape(problem.shape("grad_out"))}
        some_mask = torch.from_numpy(np.random.default_rng(0).random(problem.score_shape, np.float32) >= dropout_p)
        without_dropout = Oracle(replace(problem, dropout=0.0), self._device, None, described.values)
        if without_dropout.judge(outputs, self._conventions, aggregates=False).findings:
            return None
        with_mask = Oracle(problem, self._device, some_mask, described.values, dropout_p)
        if with_mask.judge(outputs, self._conventions, aggregates=False).ratio < _FAR_BEYOND_ROUNDING:
            return None
        return check_dropout_rate(torch.ones_like(some_mask, device=self._device), described, dropout_p)

    def move_to(self, device: torch.device) -> None:
        """Until the backward, the copies can wait on the host. A program may need all of its accelerator's memory."""
        if self.described.values["q"].device != device:
            self.described = self.described.copied(device)
            self._out = None if self._out is None else self._out.to(device)

    def has_same_values(self, saved: dict[str, Tensor]) -> bool:
        """Returns whether a backward has got the forward's tensors. Any that torch has padded are passed over."""
        ours = {**self.described.values, "out": self._out}
        pairs = [(ours[name], each) for name, each in saved.items()]
        return all(one is None or one.shape != other.shape or one.equal(other.to(one)) for one, other in pairs)

    def start_backward(self, needs_grad: Sequence[str], grad_out: Tensor) -> None:
        self._awaited = {}
        self.move_to(self._device)
        # A non-finite grad_out is not judged, since loss scaling overflows on purpose.
        if self._out is not None and not self._is_second_order and grad_out.isfinite().all():
            described = self.described.with_backward(needs_grad, grad_out)
            self._awaited = dict.fromkeys(needs_grad, (described, self._oracle(described)))
        self._is_second_order |= torch.is_grad_enabled()  # After create_graph, later gradients have further terms.

    def gradient(self, name: str, gradient: Tensor | None) -> None:
        if name not in self._awaited or gradient is None or self._out is None:
            return
        described, oracle = self._awaited.pop(name)
        shape = described.case.problem.shape(name)
        # Where the case expands a tensor that the call broadcasts, the call's gradient is a sum of the case's.
        if self.report_device_fault(described) or gradient.numel() != math.prod(shape):
            return
        outputs = {"out": self._out, f"d{name}": gradient.detach().reshape(shape)}
        verdict = oracle.judge(outputs, self._conventions, aggregates=False)
        if not (verdict.findings and _may_have_overflowed(gradient, described, verdict)):
            self._on_verdict(described, verdict.findings, verdict.ratio)

    def is_finished(self) -> bool:
        """Returns whether all gradients have come, in a backward after which no other can follow."""
        keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", torch.is_grad_enabled)
        return not self._awaited and not keeps_graph()

    def report_device_fault(self, described: Described) -> bool:
        """Reports a crash if the kernel has left the device unusable, and returns whether it has."""
        if fault := device_fault(self._device):  # The tensors' values are lost with the device.
            crash = Finding.of_error("crash", f"left {self._device} unusable: ", fault)
            self._on_verdict(replace(described, values={}), [crash], math.inf)
        return bool(fault)

    def _oracle(self, described: Described) -> Oracle:
        problem, kept = described.case.problem, None
        if self._kept_bits is not None:
            bits = np.unpackbits(self._kept_bits, count=math.prod(problem.score_shape))
            kept = torch.from_numpy(bits).view(problem.score_shape).bool()
        return Oracle(problem, self._device, kept, described.values, self._dropout_p)


def _may_have_overflowed(gradient: Tensor, described: Described, verdict: Verdict) -> bool:
    """Returns whether loss scaling may explain a non-finite fp16 gradient, by overflow in dP or in a partial sum."""
    if gradient.dtype != torch.float16 or gradient.isfinite().all():
        return False
    dp = math.prod(float(described.values[name].float().norm(dim=-1).max()) for name in ("grad_out", "v"))
    sums = (float(expected.value.abs().max()) for expected in verdict.expectation.tensors.values())
    return max(dp, *sums) > torch.finfo(torch.float16).max / 4


class DropoutProbe:
    """Saves the random state before a call, and later calls its kernel again from that state."""

    def __init__(self, call: Call, rerun: Callable[[Call], Tensor]) -> None:
        self._call, self._rerun, device = call.mapped(Tensor.detach), rerun, call.q.device
        self._module = torch if device.type == "cpu" else device_module(device.type)
        self._which = [] if device.type == "cpu" else [device]
        self._state_before_call = self._module.get_rng_state(*self._which)
        self._final_states: set[bytes] = set()  # There are several if something else has used the generator meanwhile.

    def has_drawn(self) -> bool:
        """Returns whether the call has used the device's generator."""
        return not torch.equal(self._state_before_call, self._module.get_rng_state(*self._which))

    def kept_weights(self, out: Tensor) -> Tensor | None:
        """Returns None if the kernel does not repeat its output."""
        again, out = self._run(self._call), out.detach()
        # A kernel may round differently when it has no backward to prepare.
        rounding = torch.finfo(out.dtype).eps * float(out.nan_to_num(0, 0, 0).abs().max())
        if again.shape != out.shape or not torch.allclose(again, out, rtol=0, atol=rounding, equal_nan=True):
            return None
        # With equal scores and no hidden key, only dropout can make a weight zero.
        blank = self._call.mapped(lambda each: torch.full_like(each, each.dtype == torch.bool))
        kept = recover_weights(blank.v, lambda: self._run(blank) != 0)
        return kept if len(self._final_states) == 1 else None

    def _run(self, call: Call) -> Tensor:
        programs_state = self._module.get_rng_state(*self._which)
        try:
            self._module.set_rng_state(self._state_before_call, *self._which)
            return self._rerun(call)
        finally:
            self._final_states.add(self._module.get_rng_state(*self._which).numpy().tobytes())
            self._module.set_rng_state(programs_state, *self._which)


def check_dropout_rate(kept: Tensor, described: Described, dropout_p: float) -> Finding | None:
    """Tests the share of kept weights, among those on which neither causality nor a mask has an effect."""
    problem, mask = described.case.problem, described.values.get("mask")
    kept = kept.bool().reshape(problem.score_shape)
    visible = torch.ones_like(kept)
    if mask is not None:
        visible &= mask if mask.dtype == torch.bool else mask == 0
    if problem.causal:  # This triangle is visible whichever corner causality is aligned to.
        visible = visible.tril(min(0, problem.kv_len - problem.q_len))
    return wrong_rate(kept[visible], dropout_p)
