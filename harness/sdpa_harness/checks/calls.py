"""Calls the kernel under test. Every kind of check is built from these parts.

A check runs one test case on one backend, perhaps under a guard (a workaround that wraps SDPA). `Setup` loads them.
`Caller` makes the case's tensors and calls the backend on them. `Progress` collects the findings (the faults found).
With `records_kernel`, a dispatch mode records which kernel a call reaches.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.case import changed
from sdpa_cases.problem import Problem, Shape
from sdpa_cases.tensors import copy_of, filled_buffers, inputs_from_buffers, without_expanded_dims
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends import Backend, CallResult, Declined, SdpaBackend, process_state
from sdpa_harness.backends.environment import with_platform_rounding
from sdpa_harness.backends.loading import load_backend, load_guard
from sdpa_harness.backends.process_state import restore_switches
from sdpa_harness.backends.torch_kernels import SdpaSpy
from sdpa_harness.checks.check import Check
from sdpa_harness.devices import device_fault, raise_pending_errors
from sdpa_harness.errors import short_line
from sdpa_harness.guards import rescue_rows
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.oracle.bits import InputWatch, watch_by_checksum
from sdpa_harness.oracle.compare import as_plain_tensor, check_form, in_context
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding


class Timer(Hashable, Protocol):
    """Measures how long a kernel runs, since only that counts toward the timeout. `allow` multiplies the timeout."""

    def start_call(self) -> None: ...
    def end_call(self) -> None: ...
    def allow(self, factor: int) -> None: ...


@dataclass(frozen=True)
class Setup:
    """A check with its backend and guard loaded, on its device."""

    check: Check
    backend: Backend
    guard: Guard | None
    device: torch.device
    timer: Timer
    repeat: int = 0  # A check makes this many further calls, in search of races.

    @classmethod
    def load(
        cls, check: Check, device: torch.device, timer: Timer, repeat: int = 0, *, keep_switches: bool = False
    ) -> "Setup":
        """A patch is not loaded here, since even its import may change the process."""
        backend = load_backend(check.backend)
        guard = load_guard(check.guard) if check.guard and not check.patch else None
        if not keep_switches:
            restore_switches(backend.support.conventions.precision)
        return cls(check, backend, guard, device, timer, repeat)

    @property
    def case(self) -> Case:
        return self.check.case

    def on(self, case: Case) -> "Setup":
        return replace(self, check=replace(self.check, case=case))

    def conventions(self, problem: Problem, matmul_format: str | None = None) -> Conventions:
        """Returns the backend's and the platform's conventions, unless a guard fills the rows with no visible key.

        Packed requests have such rows only as the padding of their dense form. A model may have set torch's float32
        matrix products to a coarser `matmul_format`.
        """
        guards = getattr(self.guard, "guards", [self.guard])
        own = with_platform_rounding(self.backend.support.conventions, self.device)
        own = replace(own, precision=own.precision or matmul_format)
        if rescue_rows in guards and problem.mask != "none" and own.empty_rows != "zeros":
            # The guard sees only the mask, so a row that a window empties still gets the kernel's own answer.
            return replace(own, empty_rows="undefined" if problem.features else "zeros")
        return replace(own, empty_rows="zeros") if self.backend.is_packed else own


class KernelRaised(Exception):
    """Wraps what a kernel raised, so that it cannot be mistaken for a fault of the harness."""

    def __init__(self, error: BaseException, result: CallResult, call: Case, *, is_fatal: bool) -> None:
        self.error, self.result, self.call = error, result, call
        self.is_fatal = is_fatal  # The process or the device is unfit for later calls.
        self.in_inference = False


class ProcessCorrupted(Exception):
    """A kernel has changed state that all later calls depend on."""


class MalformedOutput(Exception):
    """A later call gave an output of the wrong type, shape, dtype or device."""

    def __init__(self, finding: Finding) -> None:
        self.finding = in_context(finding, "in a later call")


@dataclass
class Progress:
    """What a check has found so far. It is filled in along the way, so that an exception loses nothing."""

    result: CallResult = field(default_factory=CallResult)  # This is what the check's first call returned.
    findings: list[Finding] = field(default_factory=list)
    ratio: float | None = None  # This is the largest error / allowed error, once the outputs are compared.
    details: dict[str, Any] = field(default_factory=dict)  # These are further fields of the Result.

    @contextlib.contextmanager
    def on_exception(self, find: Callable[[], list[Finding]]) -> Iterator[None]:
        """If the kernel raises, adds what `find` returns, so that the exception does not hide a worse fault."""
        try:
            yield
        except KernelRaised as raised:
            if not raised.is_fatal:
                self.findings += find()
            raise


@contextlib.contextmanager
def as_kernel(result: CallResult, setup: Setup) -> Iterator[None]:
    """Treats the block as the kernel's own code: its time counts toward the timeout, and it raises KernelRaised."""
    before, error = process_state.read(), None
    setup.timer.start_call()
    try:
        yield
    except Declined as refusal:
        result.declined = short_line(str(refusal))
    except BaseException as raised:  # sys.exit() in a kernel is the kernel's fault too.
        error = raised
    try:
        if not (result.declined and setup.backend.is_plain_sdpa and not result.kernel):  # torch launched nothing.
            raise_pending_errors(setup.device)
    except Exception as pending:
        error = error or pending
    setup.timer.end_call()
    if changes := process_state.changes_since(before):
        error = ProcessCorrupted(f"the call {' and '.join(changes)}")
    if error:
        raise KernelRaised(error, result, setup.case, is_fatal=bool(changes or device_fault(setup.device))) from None


@contextlib.contextmanager
def ignoring_exceptions() -> Iterator[None]:
    """Ignores what a kernel raises, unless that leaves the process unfit for later calls."""
    try:
        yield
    except KernelRaised as raised:
        if raised.is_fatal:
            raise


def wrong_kernel(backend: Backend, result: CallResult) -> list[Finding]:
    """A backend that forces a kernel must have run that kernel."""
    if backend.forced_kernel in (None, result.kernel):
        return []
    return [Finding("wrong_kernel", f"{result.kernel or 'no kernel'} ran, not {backend.forced_kernel}")]


@functools.lru_cache(maxsize=1)  # The checks of one case run consecutively.
def _originals(case: Case, device: torch.device) -> dict[str, Tensor]:
    return filled_buffers(case.problem, case.placements(), device)


@functools.lru_cache(maxsize=1)
def _output_specs(problem: Problem) -> dict[str, tuple[torch.Size, Shape, torch.dtype]]:
    """Returns each output's shape as the kernel gives it, its shape at rank 4, and its dtype."""
    return {
        name: (torch.Size(problem.passed_shape(like)), problem.shape(like), torch_dtype(problem.dtype_of(like)))
        for name, like in {"out": "grad_out", **problem.gradients, **problem.side_outputs}.items()
    }


@functools.lru_cache(maxsize=1)
def in_inference(case: Case) -> Case:
    return changed(case, grads="", after=None) or case


class Caller:
    """Holds one case's tensors, and calls the backend on them."""

    def __init__(self, setup: Setup) -> None:
        case, device = setup.case, setup.device
        self.problem, self._placements = case.problem, case.placements()
        self.originals = {} if case.problem.huge else _originals(case, device)  # Kernels get only copies.
        copies = {name: copy_of(buffer, case.problem) for name, buffer in self.originals.items()}
        self.inputs = inputs_from_buffers(copies, case.problem, self._placements) if copies else case.inputs(device)
        self.setup, self.conventions = setup, setup.conventions(self.problem)
        self._forward_inputs = replace(self.inputs, grad_out=None)
        self._tensor_device = self.inputs.q.device  # Unlike `setup.device`, this always has an index, as in cuda:0.
        self._kernel: str | None = None  # The last call reached this kernel.

    def call(
        self, into: CallResult | None = None, *, backward: bool = True, reseed: bool = True, interleave: bool = False
    ) -> CallResult:
        """Makes one call. With `interleave`, a forward on other values comes before the backward."""
        result, setup = into or CallResult(), self.setup
        inputs = self.inputs if backward else self._forward_inputs
        if reseed:
            self._reseed()
        with as_kernel(result, setup):
            setup.backend.run(self.problem, inputs, setup.guard, result, interleave=interleave)
        self._kernel = result.kernel
        return result

    def backward(self, result: CallResult, *, retain_graph: bool = False) -> CallResult:
        """Differentiates the output of a dense call that was made without its backward."""
        gradients, backend = CallResult(), self.setup.backend
        assert isinstance(backend, SdpaBackend)
        with as_kernel(gradients, self.setup):
            gradients.outputs = backend.backward(result.outputs["out"], self.inputs, retain_graph=retain_graph)
        return gradients

    def _reseed(self) -> None:
        if self.problem.dropout:
            # torch.manual_seed formats a stack trace for each accelerator that is not in use.
            (torch.default_generator if self.setup.device.type == "cpu" else torch).manual_seed(self.problem.seed)

    def infer(self, *, records_kernel: bool) -> CallResult:
        """Calls as a model does in inference: nothing needs a gradient, and gradients are off."""
        result, setup = (
            CallResult(records_kernel=records_kernel, kernel=None if records_kernel else self._kernel),
            self.setup,
        )
        problem, inputs = in_inference(setup.case).problem, self.inputs.for_inference()
        try:
            with as_kernel(result, setup), torch.no_grad():
                setup.backend.run(problem, inputs, setup.guard, result, interleave=False)
        except KernelRaised as raised:
            raised.in_inference, raised.call = True, in_inference(setup.case)
            raise
        return result

    def range_of_outputs(self, calls: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns each output's least and greatest elements over many calls, with no synchronization between them."""
        setup, least, greatest = self.setup, CallResult(), CallResult()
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
        return self.split_valid_outputs(least)[0], self.split_valid_outputs(greatest)[0]

    def split_valid_outputs(self, result: CallResult) -> tuple[dict[str, Tensor], list[Finding]]:
        """Returns the outputs that can be judged, at rank 4, and what is wrong with the others."""
        specs, outputs, findings = _output_specs(self.problem), {}, []  # A replay changes the problem with each step.
        for name, found in result.outputs.items():
            found, (passed_shape, shape, dtype) = as_plain_tensor(found), specs[name]
            if finding := check_form(name, found, passed_shape, dtype, self._tensor_device):
                findings.append(finding)
                # The values are still compared, or a baseline that accepts the wrong dtype would hide wrong values.
                if finding.kind != "dtype" or not found.is_floating_point() or found.device != self._tensor_device:
                    continue
                found = found.to(dtype)
            found = found.detach()
            if not self.problem.huge:  # A later call may overwrite the kernel's own tensor.
                found = found.clone(memory_format=torch.contiguous_format)
            outputs[name] = found if passed_shape == shape else found.reshape(shape)
        return outputs, findings

    def first_call(self, progress: Progress) -> list[Finding]:
        """Makes the check's first call, into `progress.result`. Returns findings for any writes to its inputs."""
        inputs = self.inputs
        watch = watch_by_checksum(inputs) if self.problem.huge else InputWatch.of(inputs, self.originals).findings
        with progress.on_exception(watch):
            self.call(into=progress.result)
        return watch() if "out" in progress.result.outputs else []

    def inspect(self, progress: Progress, writes: list[Finding]) -> tuple[dict[str, Tensor], bool]:
        """Records every fault except wrong numbers. Returns the outputs, and whether they and the inputs are intact."""
        result = progress.result
        outputs, malformed = self.split_valid_outputs(result)
        progress.findings += malformed + result.findings + writes + wrong_kernel(self.setup.backend, result)
        return outputs, not (malformed or writes)

    def call_again(self, *, backward: bool, reseed: bool = True, records_kernel: bool = True) -> dict[str, Tensor]:
        """Repeats a call that the backend has accepted. This time, another forward comes before the backward."""
        result = CallResult(records_kernel=records_kernel, kernel=None if records_kernel else self._kernel)
        self.call(result, backward=backward, reseed=reseed, interleave=backward and not self.problem.huge)
        if "out" not in result.outputs:
            raise Declined(result.declined)
        outputs, findings = self.split_valid_outputs(result)
        if findings:
            raise MalformedOutput(findings[0])
        return outputs

    def forward(self, *, reseed: bool = True) -> Tensor:
        return self.call_again(backward=False, reseed=reseed, records_kernel=False)["out"]

    @contextlib.contextmanager
    def changing(self, names: str) -> Iterator[list[Tensor]]:
        """Yields some of Q, K and V to modify in place, which keeps their layout. Restores their values on exit."""
        try:
            yield [without_expanded_dims(self.inputs.views[name]) for name in names]
        finally:
            with contextlib.suppress(RuntimeError):  # After a device fault, raising here would hide the kernel's error.
                for name in names:
                    buffer = self._placements[name].shared or name
                    self.inputs.buffers[buffer].copy_(self.originals[buffer])


def torch_kernel_behind(setup: Setup) -> str | None:
    """Returns the kernel that torch chooses if the backend calls SDPA. The call is stopped there, as it may crash."""
    caller, spy = Caller(setup), SdpaSpy()
    with ignoring_exceptions(), spy:
        caller.call(backward=False)
    return spy.kernel
