"""Finds which weights the dropout of a real call kept, and leaves the program's random stream as it was.

Judges a call on its own tensors, while its program runs.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sdpa_cases.operands.tensors import stored_once
from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.devices import device_fault, device_module
from sdpa_harness.oracle.compare import check_form
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.judge import Oracle, Verdict
from sdpa_harness.results.records import Finding


class KeptSet:
    """The weights that were kept. They wait for the backward as bits on the host, since each layer has as many."""

    def __init__(self, keep: Tensor, shape: tuple[int, ...], rate: float) -> None:
        self._bits, self._shape, self.rate = np.packbits(keep.cpu().numpy()), shape, rate

    def unpacked(self) -> Tensor:
        return torch.from_numpy(np.unpackbits(self._bits, count=math.prod(self._shape))).view(self._shape).bool()


class Rewinder:
    """Makes further calls with the random numbers that the next call will get. Make it before that call."""

    def __init__(self, call: Call, again: Callable[[Call], Tensor]) -> None:
        self._call, self._again, self._device = call.mapped(Tensor.detach), again, call.q.device
        self._start = _random_state(self._device)

    def kept(self) -> Tensor:
        """With equal scores no weight underflows, and a one-hot V turns the output into the weights themselves."""
        probe = self._call.mapped(lambda each: torch.full_like(each, each.dtype == torch.bool))
        keys, width = probe.v.shape[-2:]
        parts = []
        for start in range(0, keys, width):
            ones = probe.v[..., start : start + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
            parts.append(self._rewound(probe)[..., : keys - start] != 0)
            ones.zero_()
        return torch.cat(parts, dim=-1)

    def gives(self, out: Tensor) -> bool:
        """Returns whether the call gives this output again, which it need not if it has a generator of its own."""
        again, out = self._rewound(self._call), out.detach()
        # A kernel may round differently when it has no backward to prepare.
        rounding = torch.finfo(out.dtype).eps * float(out.nan_to_num(0, 0, 0).abs().max())
        return again.shape == out.shape and torch.allclose(again, out, rtol=0, atol=rounding, equal_nan=True)

    def _rewound(self, call: Call) -> Tensor:
        with same_random_stream(self._device):
            _set_random_state(self._device, self._start)
            return self._again(call)


def in_reach(kept: Tensor, described: Described) -> Tensor:
    """Returns the part of the kept set on which neither causality nor a mask bears."""
    kept, mask = kept.reshape(described.case.problem.score_shape), described.values.get("mask")
    reach = torch.ones_like(kept) if mask is None else (mask if mask.dtype == torch.bool else mask == 0).expand_as(kept)
    # This much is visible whichever corner causality is aligned to.
    return kept[reach.tril(min(0, kept.shape[3] - kept.shape[2])) if described.case.problem.causal else reach]


@contextlib.contextmanager
def same_random_stream(device: torch.device) -> Iterator[None]:
    before = _random_state(device)
    try:
        yield
    finally:
        _set_random_state(device, before)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else device_module(device.type).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        device_module(device.type).set_rng_state(state, device)


# It is called for the forward and for each gradient, with the call, the findings and the largest error over budget.
OnVerdict = Callable[[Described, list[Finding], float], None]


class GradientListener(Protocol):
    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None: ...

    def gradient(self, name: str, found: Tensor) -> None: ...


def nonfinite_input(values: dict[str, Tensor]) -> str | None:
    """Returns the name of an input with NaN or infinity, for which no answer can be judged. A mask may hold -inf."""
    for name, tensor in values.items():
        if not (tensor < math.inf if name == "mask" else tensor.isfinite()).all():
            return name
    return None


def with_own_gradients(call: Call, *, fused: bool = False) -> Call:
    """Returns the call on aliases of its tensors, whose gradients are this call's share and no other use's.

    A tensor that is passed more than once must add up its shares in the same order as without the aliases. Autograd
    starts with the newest alias, a fused kernel hands on Q's share first, and MATH hands on V's.
    """
    names = call.learned[::-1] if fused else call.learned
    return call.holding(**{name: torch.ops.aten.alias(call.tensors[name]) for name in names})


def follow_gradients(call: Call, out: Tensor, listener: GradientListener, *, of_inputs: bool = True) -> None:
    """Hands over grad_out as the kernel gets it, after the program's hooks, and then each gradient."""
    if not (learned := call.learned) or not out.grad_fn:
        return
    position = out.output_nr

    def before(gradients: tuple[Tensor | None, ...]) -> None:
        # The gradients of a vectorized Jacobian have no storage.
        if (grad_out := gradients[position]) is not None and torch._C._has_storage(grad_out):
            listener.start_backward(learned, grad_out)

    def after(name: str, found: Tensor | None) -> None:
        if found is not None:
            listener.gradient(name, found)

    out.grad_fn.register_prehook(before)
    for name in learned if of_inputs else ():
        call.tensors[name].register_hook(functools.partial(after, name))


class Judge:
    """Compares a call with the reference. It holds no tensor of the autograd graph, whose hooks hold it in turn."""

    def __init__(self, described: Described, conventions: Conventions, on_verdict: OnVerdict) -> None:
        copies = {name: stored_once(view).clone().expand(view.shape) for name, view in described.values.items()}
        self.described, self._conventions, self._on_verdict = replace(described, values=copies), conventions, on_verdict
        self._device = copies["q"].device
        self._kept: KeptSet | None = None
        self._out: Tensor | None = None  # It stays None unless the forward is right.
        self._differentiated_again = False
        self._awaited: dict[str, tuple[Described, Oracle]] = {}

    def forward(self, out: Tensor, kept: KeptSet | None = None) -> bool:
        """Judges the output, given what dropout kept. Returns whether it has the right shape, dtype and device."""
        described, self._kept = self.described, kept
        problem, dtype = described.case.problem, described.values["q"].dtype
        if malformed := check_form("out", out, torch.Size(described.out_shape), dtype, self._device):
            self._on_verdict(described, [malformed], math.inf)
            return False
        if problem.is_empty:
            findings = [Finding("mismatch", "out is not zero, though there is no key", "out")] if out.any() else []
            self._on_verdict(described, findings, math.inf if findings else 0.0)
            return True
        out = out.detach().clone().reshape(problem.shape("grad_out"))
        verdict = self._oracle(described).judge({"out": out}, self._conventions, aggregates=False)
        self._out = None if verdict.findings else out
        self._on_verdict(described, verdict.findings, verdict.ratio)
        return True

    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None:
        self._awaited = {}
        # Loss scaling overflows on purpose.
        if self._out is not None and not self._differentiated_again and grad_out.isfinite().all():
            described = self.described.with_backward(learned, grad_out)
            self._awaited = dict.fromkeys(learned, (described, self._oracle(described)))
        self._differentiated_again |= torch.is_grad_enabled()  # Later gradients then hold second-order terms.

    def gradient(self, name: str, found: Tensor) -> None:
        if name not in self._awaited or self._out is None:
            return
        described, oracle = self._awaited.pop(name)
        shape = described.case.problem.shape(name)
        # Where the case spells a broadcast out, the call's gradient is a sum of the case's.
        if self.reports_a_fault(described) or found.numel() != math.prod(shape):
            return
        outputs = {"out": self._out, f"d{name}": found.detach().reshape(shape)}
        verdict = oracle.judge(outputs, self._conventions, aggregates=False)
        if not (verdict.findings and _may_have_overflowed(found, described, verdict)):
            self._on_verdict(described, verdict.findings, verdict.ratio)

    def reports_a_fault(self, described: Described) -> bool:
        if fault := device_fault(self._device):  # The tensors' values are lost with the device.
            crash = Finding.of_error("crash", f"left {self._device} unusable: ", fault)
            self._on_verdict(replace(described, values={}), [crash], math.inf)
        return bool(fault)

    def _oracle(self, described: Described) -> Oracle:
        keep, rate = (self._kept.unpacked(), self._kept.rate) if self._kept else (None, None)
        return Oracle(described.case.problem, self._device, keep, described.values, rate)


def _may_have_overflowed(gradient: Tensor, described: Described, verdict: Verdict) -> bool:
    """Returns whether loss scaling may explain a non-finite fp16 gradient, by overflow in dP or in a partial sum."""
    if gradient.dtype != torch.float16 or gradient.isfinite().all():
        return False
    dp = math.prod(float(described.values[name].float().norm(dim=-1).max()) for name in ("grad_out", "v"))
    sums = (float(expected.value.abs().max()) for expected in verdict.expectation.tensors.values())
    return max(dp, *sums) > torch.finfo(torch.float16).max / 4
