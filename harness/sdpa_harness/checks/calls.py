"""A check with its backend and guard loaded, on its device.

A kernel on one case's tensors, as the invariants see it: something to call again with changed values.

Calls a backend on one case's tensors, as often as the invariants need.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.operands.tensors import Inputs, copy_of, filled_buffers, inputs_in, stored_once
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.problem import Problem, Shape
from sdpa_cases.variation import changed
from sdpa_harness.backends import process_state
from sdpa_harness.backends.base import Answer, Backend, Declined
from sdpa_harness.backends.environment import with_platforms_arithmetic
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.loading import load_backend, load_guard
from sdpa_harness.devices import device_fault, raise_pending_errors
from sdpa_harness.errors import storable
from sdpa_harness.guards import rescue_rows
from sdpa_harness.guards.calls import Guard
from sdpa_harness.oracle.compare import as_plain_tensor, check_form
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding


class Timer(Hashable, Protocol):
    """Hears when a kernel is running, since only that time counts toward the timeout."""

    def start_call(self) -> None: ...
    def end_call(self) -> None: ...
    def allow(self, factor: int) -> None: ...


@dataclass(frozen=True)
class Setup:
    check: Check
    backend: Backend
    guard: Guard | None
    device: torch.device
    timer: Timer
    repeat: int = 0  # A check makes this many further calls, in search of races.

    @classmethod
    def load(cls, check: Check, device: torch.device, timer: Timer, repeat: int = 0) -> "Setup":
        backend, guard = load_backend(check.backend), load_guard(check.guard) if check.guard else None
        restore_switches(backend.support.conventions.precision)
        return cls(check, backend, guard, device, timer, repeat)

    @property
    def case(self) -> Case:
        return self.check.case

    def on(self, case: Case) -> "Setup":
        return replace(self, check=replace(self.check, case=case))

    def conventions(self, problem: Problem) -> Conventions:
        """These are the backend's and the platform's, unless a guard answers the rows with no visible key itself.

        Packed requests have such rows only as the padding of their dense form.
        """
        guards, own = (
            getattr(self.guard, "guards", [self.guard]),
            with_platforms_arithmetic(self.backend.support.conventions, self.device),
        )
        if rescue_rows in guards and problem.mask != "none" and own.empty_rows != "zeros":
            # The guard sees only the mask, so a row that a window empties still gets the kernel's own answer.
            return replace(own, empty_rows="undefined" if problem.features else "zeros")
        return replace(own, empty_rows="zeros") if self.backend.is_packed else own


@dataclass(frozen=True)
class Subject:
    problem: Problem
    inputs: Inputs
    conventions: Conventions
    call: Callable[..., dict[str, Tensor]]  # takes `backward`, `reseed` and `watched`
    restore: Callable[[str], None]  # gives Q, K or V its values back, and whatever shares its buffer

    def forward(self, *, reseed: bool = True) -> Tensor:
        return self.call(backward=False, reseed=reseed, watched=False)["out"]

    @contextlib.contextmanager
    def changing(self, names: str) -> Iterator[list[Tensor]]:
        """Yields some of Q, K and V to write to, and restores them. In place, so the kernel sees the same layout."""
        try:
            yield [stored_once(self.inputs.views[name]) for name in names]
        finally:
            with contextlib.suppress(RuntimeError):  # On a device that the kernel has ended, this would hide its error.
                for name in names:
                    self.restore(name)


class KernelRaised(Exception):
    """Wraps what a kernel raised, so that it cannot be taken for a fault of the harness."""

    def __init__(self, error: BaseException, answer: Answer) -> None:
        self.error, self.answer = error, answer
        self.in_inference = False
        self.call: Case | None = None  # This is the call that raised, if it is not that of the check.

    def ends_the_process(self, device: torch.device) -> bool:
        return isinstance(self.error, ProcessSpoilt) or bool(device_fault(device))


class ProcessSpoilt(Exception):
    """A kernel has changed state that all later calls depend on."""


class Malformed(Exception):
    """A later call gave an output of the wrong type, shape, dtype or device."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@contextlib.contextmanager
def as_kernel(answer: Answer, setup: Setup) -> Iterator[None]:
    """The time inside counts toward the timeout, and what is raised there is the kernel's doing."""
    before, error = process_state.read(), None
    setup.timer.start_call()
    try:
        yield
    except Declined as refusal:
        answer.declined = storable(str(refusal))
    except BaseException as raised:  # sys.exit() in a kernel is its fault too
        error = raised
    try:
        if not (answer.declined and setup.backend.is_torchs_own and not answer.kernel):  # torch launched nothing.
            raise_pending_errors(setup.device)
    except Exception as pending:
        error = error or pending
    setup.timer.end_call()
    if changes := process_state.changes_since(before):
        raise KernelRaised(ProcessSpoilt(f"the call {' and '.join(changes)}"), answer) from None
    if error:
        raise KernelRaised(error, answer) from None


@contextlib.contextmanager
def ignoring_exceptions(device: torch.device) -> Iterator[None]:
    """Lets a kernel raise. What would spoil later calls is never ignored."""
    try:
        yield
    except KernelRaised as raised:
        if raised.ends_the_process(device):
            raise


@functools.lru_cache(maxsize=1)  # the checks of one case follow each other
def _originals(case: Case, device: torch.device) -> dict[str, Tensor]:
    return filled_buffers(case.problem, case.placements(), device)


class _Form(NamedTuple):
    passed: torch.Size
    shape: Shape  # at rank 4
    dtype: torch.dtype


@functools.lru_cache(maxsize=1)
def _forms(problem: Problem) -> dict[str, _Form]:
    return {
        name: _Form(torch.Size(problem.passed_shape(like)), problem.shape(like), torch_dtype(problem.dtype_of(like)))
        for name, like in {"out": "grad_out", **problem.gradients, **problem.side_outputs}.items()
    }


@functools.lru_cache(maxsize=1)
def in_inference(case: Case) -> Case:
    return changed(case, grads="", after=None) or case


class Caller:
    def __init__(self, setup: Setup) -> None:
        case, device = setup.case, setup.device
        self.problem, self._placements = case.problem, case.placements()
        self.originals = {} if case.problem.huge else _originals(case, device)  # No kernel ever gets these.
        copies = {name: copy_of(buffer, case.problem) for name, buffer in self.originals.items()}
        self.inputs = inputs_in(copies, case.problem, self._placements) if copies else case.inputs(device)
        self._setup, self.conventions = setup, setup.conventions(self.problem)
        self._forward_inputs = replace(self.inputs, grad_out=None)
        self._tensor_device = self.inputs.q.device  # This one has an index.
        self._kernel: str | None = None  # The last call reached this kernel.

    def answer(
        self, into: Answer | None = None, *, backward: bool = True, reseed: bool = True, interleave: bool = False
    ) -> Answer:
        answer, setup = into or Answer(), self._setup
        inputs = self.inputs if backward else self._forward_inputs
        if reseed:
            self._reseed()
        with as_kernel(answer, setup):
            setup.backend.run(self.problem, inputs, setup.guard, answer, interleave=interleave)
        self._kernel = answer.kernel
        answer.outputs.update({name: as_plain_tensor(found) for name, found in answer.outputs.items()})
        return answer

    def _reseed(self) -> None:
        if self.problem.dropout:
            # torch.manual_seed formats a stack trace for each accelerator that is not in use.
            (torch.default_generator if self._setup.device.type == "cpu" else torch).manual_seed(self.problem.seed)

    def infer(self, *, watched: bool) -> Answer:
        """Calls as a model does in inference: nothing needs a gradient, and gradients are off."""
        answer, setup = Answer(watched=watched, kernel=None if watched else self._kernel), self._setup
        problem, inputs = in_inference(setup.case).problem, self.inputs.for_inference()
        try:
            with as_kernel(answer, setup), torch.no_grad():
                setup.backend.run(problem, inputs, setup.guard, answer, interleave=False)
        except KernelRaised as raised:
            raised.in_inference, raised.call = True, in_inference(setup.case)
            raise
        answer.outputs = {name: as_plain_tensor(found) for name, found in answer.outputs.items()}
        return answer

    def extremes(self, calls: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns each output's least and greatest elements in many calls, which follow each other without a wait."""
        setup, least, greatest = self._setup, Answer(), Answer()
        with as_kernel(least, setup):
            again = setup.backend.repeater(self.problem, self.inputs, setup.guard)
            for _ in range(calls + 1):
                setup.timer.start_call()
                self._reseed()
                for name, found in again().items():
                    found = found.detach()
                    if name not in least.outputs:
                        least.outputs[name], greatest.outputs[name] = found.clone(), found.clone()
                    torch.minimum(least.outputs[name], found, out=least.outputs[name])
                    torch.maximum(greatest.outputs[name], found, out=greatest.outputs[name])
        return self.well_formed(least)[0], self.well_formed(greatest)[0]

    def well_formed(self, answer: Answer) -> tuple[dict[str, Tensor], list[Finding]]:
        """Returns the outputs that can be judged, at rank 4, and what is wrong with the others."""
        forms, outputs, findings = _forms(self.problem), {}, []  # a replay changes the problem with each step
        for name, found in answer.outputs.items():
            form = forms[name]
            if finding := check_form(name, found, form.passed, form.dtype, self._tensor_device):
                findings.append(finding)
                # An excuse for the dtype must not cover the numbers, so they are judged where they can be.
                if finding.kind != "dtype" or not found.is_floating_point() or found.device != self._tensor_device:
                    continue
                found = found.to(form.dtype)
            found = found.detach()
            if not self.problem.huge:  # a later call may write to it
                found = found.clone(memory_format=torch.contiguous_format)
            outputs[name] = found if form.passed == form.shape else found.reshape(form.shape)
        return outputs, findings

    def subject(self) -> Subject:
        return Subject(self.problem, self.inputs, self.conventions, self._outputs, self._restore)

    def _restore(self, tensor: str) -> None:
        name = self._placements[tensor].shared or tensor
        self.inputs.buffers[name].copy_(self.originals[name])

    def _outputs(self, *, backward: bool, reseed: bool = True, watched: bool = True) -> dict[str, Tensor]:
        """Repeats a call that the backend has taken. This time, another forward comes before the backward."""
        interleave = backward and not self.problem.huge
        answer = Answer(watched=watched, kernel=None if watched else self._kernel)
        self.answer(answer, backward=backward, reseed=reseed, interleave=interleave)
        if "out" not in answer.outputs:
            raise Declined(answer.declined)
        outputs, findings = self.well_formed(answer)
        if findings:
            raise Malformed(findings[0])
        return outputs
