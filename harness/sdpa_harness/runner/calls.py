"""Calls a backend on one case's tensors, as often as the invariants need."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends.base import Answer, Backend, Declined
from sdpa_harness.backends.devices import synchronize
from sdpa_harness.errors import storable
from sdpa_harness.guards import rescue_rows
from sdpa_harness.guards.calls import Guard
from sdpa_harness.oracle.compare import check_form
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding
from sdpa_harness.runner.messages import KERNEL_RETURNED, KERNEL_STARTED


class KernelRaised(Exception):
    """Wraps what a kernel raised, so that it cannot be taken for a fault of the harness."""

    def __init__(self, error: BaseException, answer: Answer) -> None:
        self.error, self.answer = error, answer


class Malformed(Exception):
    """A later call gave an output of the wrong type, shape, dtype or device."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def conventions_of(backend: Backend, guard: Guard | None, problem: Problem) -> Conventions:
    """One guard answers rows with no visible key itself."""
    rescued = rescue_rows in getattr(guard, "guards", [guard]) and problem.mask != "none" and not problem.features
    return replace(backend.support.conventions, empty_rows="zeros") if rescued else backend.support.conventions


@contextlib.contextmanager
def as_kernel(answer: Answer, device: torch.device, notify: Callable[[str], None]) -> Iterator[None]:
    """The time inside counts toward the timeout, and what is raised there is the kernel's doing."""
    notify(KERNEL_STARTED)
    try:
        try:
            yield
        except Declined as refusal:
            answer.declined = storable(str(refusal))
        synchronize(device)
    except BaseException as error:  # sys.exit() in a kernel is its fault too
        raise KernelRaised(error, answer) from None
    finally:
        notify(KERNEL_RETURNED)


class Caller:
    def __init__(
        self, case: Case, backend: Backend, guard: Guard | None, device: torch.device, notify: Callable[[str], None]
    ) -> None:
        self.problem, self.inputs = case.problem, case.inputs(device)
        self._backend, self._guard, self._device, self._notify = backend, guard, device, notify
        self.conventions = conventions_of(backend, guard, self.problem)
        self._forward_inputs = replace(self.inputs, grad_out=None)
        self._tensor_device = self.inputs.q.device  # with its index

    def answer(
        self, *, backward: bool = True, reseed: bool = True, interleave: bool = False, watched: bool = True
    ) -> Answer:
        answer, inputs = Answer(watched=watched), self.inputs if backward else self._forward_inputs
        if reseed and self.problem.dropout:
            # torch.manual_seed formats a stack trace for each accelerator that is not in use.
            (torch.default_generator if self._device.type == "cpu" else torch).manual_seed(self.problem.seed)
        with as_kernel(answer, self._device, self._notify):
            self._backend.run(self.problem, inputs, self._guard, answer, interleave=interleave)
        return answer

    def well_formed(self, answer: Answer) -> tuple[dict[str, Tensor], list[Finding]]:
        """The outputs that can be judged, at rank 4, and what is wrong with the others."""
        problem, outputs, findings = self.problem, {}, []
        for name, found in answer.outputs.items():
            like = (problem.gradients | problem.side_outputs).get(name, "grad_out")
            dtype = torch_dtype(problem.mask_dtype if like == "mask" else problem.dtype)
            shape = problem.shape(like)
            if finding := check_form(name, found, torch.Size(problem.at_rank(shape)), dtype, self._tensor_device):
                findings.append(finding)
            else:  # a copy, where that fits, since a later call may write to it
                outputs[name] = (found.detach() if problem.huge else found.detach().clone()).reshape(shape)
        return outputs, findings

    def outputs(self, *, backward: bool, reseed: bool = True, watched: bool = True) -> dict[str, Tensor]:
        """For a call that the backend has taken once. A backward comes after another forward this time."""
        interleave = backward and not self.problem.huge
        answer = self.answer(backward=backward, reseed=reseed, interleave=interleave, watched=watched)
        if "out" not in answer.outputs:
            raise Declined(answer.declined)
        outputs, findings = self.well_formed(answer)
        if findings:
            raise Malformed(findings[0])
        return outputs
