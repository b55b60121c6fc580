"""Counts each attention call that a hook reports, and writes it to the capture (the file of a program's calls).

With `check`, each call is also judged: its output and gradients are compared with the float64 reference.
"""

import functools
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_cases.captured import Line
from sdpa_harness.backends.environment import describe_environment, with_platform_rounding
from sdpa_harness.capturing import files, masks, saved_tensors
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import DropoutProbe, LiveCheck, check_dropout_rate, nonfinite_input
from sdpa_harness.capturing.module_names import ModuleNames
from sdpa_harness.capturing.signals import suppressing_ours
from sdpa_harness.capturing.writer import CaptureWriter
from sdpa_harness.devices import HOST
from sdpa_harness.errors import WrongCall
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.captures import FULL
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding, Result

REGISTERED = "registered"  # This names a library's kernel for the whole SDPA operator.
UNREPEATABLE = "its dropout cannot be repeated"
_MAX_SIGNATURES = 2**16  # Beyond this many, sampling forgets which signatures it has seen.


@dataclass(frozen=True)
class ObservedCall:
    """An attention call as a hook reports it, restated as an SDPA call on plain tensors."""

    call: Call
    kernel: str
    conventions: Conventions = field(default_factory=Conventions)
    # This adds what is costly to build, such as a mask. It raises CaseError if no SDPA call is equivalent.
    complete: Callable[[Call], Call] = lambda call: call
    rerun: Callable[[Call], Tensor] | None = None  # This runs the same kernel on other tensors, to examine dropout.
    reports_dropout: bool = False  # The hook will tell which weights dropout kept.
    module_path: str | None = None  # Compiled code gives this, since its nn.Modules have no stack frames.


class Recorder:
    """Records one process's calls for one capture. `sdpa_harness.capture` explains the options."""

    def __init__(
        self, draft: files.Draft, values: bool, check: bool, keep_going: bool, sample: int, backend: str | None
    ) -> None:
        self.draft, self.writer = draft, CaptureWriter(draft, values)
        self.check, self.keep_going, self.sample, self.backend = check, keep_going, sample, backend
        self.calls = 0
        self.first_wrong: dict[str, Line] = {}  # The keys are modules.
        self.with_backward: set[tuple[str, str]] = set()  # For each of these modules and cases, one has been written.
        self._names, self._signatures, self._calls_by_module = ModuleNames(), set[Hashable](), Counter[str]()

    def count(self, kernel: str, module_path: str | None) -> "RecordedCall":
        """This is all that a call needs in order to be counted, so it cannot fail."""
        module = "unknown"
        with suppressing_ours():
            module = self._names.current(module_path)
        self.calls += 1
        return RecordedCall(self, module, kernel)

    def is_sampled(self, module: str, observed: ObservedCall) -> bool:
        """Samples every Nth call, and the first with each signature (all that decides a kernel's code path)."""
        if self.sample == 1:
            return True
        tensors = observed.call.tensors.values()
        layouts = [(t.shape, t.stride(), t.dtype, t.data_ptr() % 16, t.requires_grad) for t in tensors]
        options = [(name, value) for name, value in observed.call.options.items() if name != "attn_mask"]
        signature = (observed.kernel, *layouts, *options)
        if len(self._signatures) > _MAX_SIGNATURES:
            self._signatures.clear()
        # Each module has its own count. With a shared count, the same layer could be the Nth in every step.
        is_sampled = signature not in self._signatures or self._calls_by_module[module] % self.sample == 0
        self._signatures.add(signature)
        self._calls_by_module[module] += 1
        return is_sampled


class RecordedCall:
    """Follows one call through its forward and its backward, and counts it under its latest outcome.

    It holds none of the program's tensors beyond the forward, and is in no reference cycle, so it frees its own early.
    """

    def __init__(self, recorder: Recorder, module: str, kernel: str) -> None:
        self.recorder, self._module, self._number, self._kernel = recorder, module, recorder.calls, kernel
        self._outcome, self._counted_backward = "it did not return", False
        self.described: Described | None = None  # This stays None if the call is only counted.
        self.check: LiveCheck | None = None
        self.trusts_saved_tensors = True
        self._probe: DropoutProbe | None = None
        recorder.draft.count(module, kernel, self._outcome)

    def start(self, observed: ObservedCall, may_have_backward: bool) -> None:
        """Where they can, hooks call this before a kernel can crash. CaseError says why a call is only counted."""
        recorder, call, self._may_have_backward = self.recorder, observed.call, may_have_backward
        self._device, self._dropout_p = call.q.device, call.options.get("dropout_p", 0.0)
        # Reading a tensor would abort the capture of a CUDA graph.
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CaseError("it is made in a CUDA graph, whose replays cannot be seen")
        if not recorder.is_sampled(self._module, observed):
            self._set_outcome("it is not in the sample")
            return
        real = describe(observed.complete(call))
        described = real if recorder.writer.stores_values else masks.without_data(real)
        is_folded = recorder.writer.fold(self._module, described, real.pattern)
        has_room = is_folded or recorder.writer.add_call(self._module, described)
        needs_values = recorder.writer.stores_values and (self._module, described.case.id) not in recorder.with_backward
        self.described = described.copied(HOST) if needs_values and may_have_backward else replace(described, values={})
        if recorder.check:
            self._start_check(observed, described)
        else:
            self._set_outcome("no check was asked for" if has_room else FULL)

    def _start_check(self, observed: ObservedCall, described: Described) -> None:
        if described.case.problem.huge:
            self._set_outcome("it is huge")
        elif self._dropout_p >= 1:
            self._set_outcome("it drops every weight")
        elif self._dropout_p and not (observed.rerun or observed.reports_dropout):
            self._set_outcome(UNREPEATABLE)
        elif name := nonfinite_input(described.values):
            if self.recorder.first_wrong and self.recorder.keep_going:
                self._set_outcome("its inputs hold NaN or infinity, after a wrong call")
            else:
                self._fail(described, [f"{name} holds NaN or infinity before this call, so the cause lies earlier"])
        else:
            conventions = with_platform_rounding(observed.conventions, self._device)
            on_verdict = functools.partial(RecordedCall._on_verdict, weakref.proxy(self))
            self.check = LiveCheck(described, conventions, on_verdict)
            self.trusts_saved_tensors = not saved_tensors.may_be_changed()
            if self._dropout_p and observed.rerun and not described.case.problem.is_empty:
                self._probe = DropoutProbe(observed.call, observed.rerun)

    def give_up(self, reason: str) -> None:
        """Counts the call as not judged, unless it has been found wrong."""
        if self._outcome != files.WRONG:
            self._set_outcome(reason)
        if not self.described:
            self.recorder.writer.add_note(self._module, f"not recorded: {reason}")
        self.end_check()

    def end_check(self) -> None:
        self.check = self._probe = None

    def cancel(self) -> None:
        """Takes the call out of the counts, since it will be reported again."""
        self.recorder.draft.count(self._module, self._kernel, self._outcome, -1)
        self.check = None

    def check_device(self) -> None:
        if self.check and self.check.report_device_fault(self.check.described):
            self.check = None

    def forward(self, out: Tensor, kept: Tensor | None = None, is_drawn: bool = False) -> None:
        """`kept` tells which weights dropout kept. Unless it is the drawn mask itself, it lacks those that are zero."""
        probe, self._probe = self._probe, None  # The probe holds the program's tensors, so release it early.
        if not self.check:
            return
        described = self.check.described
        if self._dropout_p and not described.case.problem.is_empty:
            if kept is not None and kept.numel() != math.prod(described.case.problem.score_shape):
                raise CaseError(UNREPEATABLE)  # MATH has drawn one mask for all that V is broadcast over.
            if probe and probe.has_drawn():  # Another call of a kernel with its own generator would advance that one.
                kept, is_drawn = probe.kept_weights(out), True
            if kept is None:
                finding = self.check.ignored_dropout(out, self._dropout_p)
            else:
                finding = check_dropout_rate(kept, described, self._dropout_p) if is_drawn else None
            if finding:
                self._on_verdict(described, [finding], math.inf)
                return
            if kept is None:
                raise CaseError(UNREPEATABLE)
        self.check.forward(out, kept, self._dropout_p)
        if self._may_have_backward:
            self.check.move_to(HOST)

    def start_backward(self, needs_grad: Sequence[str], grad_out: Tensor) -> None:
        if not self.described:
            return
        described, self.described = self.described, replace(self.described, values={})
        try:
            described = described.with_backward(needs_grad, grad_out)
        except CaseError as error:
            self.recorder.writer.add_note(self._module, f"backward not recorded: {error}")
            return
        has_room = self.recorder.writer.add_call(self._module, described)
        if not (has_room or self.recorder.check):
            self._set_outcome(FULL)
        elif has_room and "q" in described.values:
            self.recorder.with_backward.add((self._module, self.described.case.id))
        if self.check:
            self.check.start_backward(needs_grad, grad_out)

    def compare_saved_tensors(self, saved: dict[str, Tensor]) -> None:
        """A program can also change them with a hook on one tensor, or through `.data`."""
        if self.check and not self.check.has_same_values(saved):
            self.trusts_saved_tensors = False

    def end_check_unless_trusted(self) -> None:
        if self.check and not self.trusts_saved_tensors:
            self.recorder.writer.add_unwatched("backwards whose saved tensors the program may have changed")
            self.end_check()

    def gradient(self, name: str, gradient: Tensor | None) -> None:
        self.end_check_unless_trusted()
        if self.check:
            self.check.gradient(name, gradient)
            if self.check.is_finished():  # A program may keep its loss, and with that the graph and its hooks.
                self.check = None

    def _on_verdict(self, described: Described, findings: list[Finding], _ratio: float) -> None:
        is_backward = bool(described.case.problem.grads)
        if is_backward and not self._counted_backward:
            self._counted_backward = True
            self.recorder.draft.count(self._module, self._kernel, files.BACKWARD)
        if findings or not is_backward:
            self._set_outcome(files.WRONG if findings else files.RIGHT)
        if findings and not (self._module in self.recorder.first_wrong and self.recorder.keep_going):
            backend = "default" if self._kernel == REGISTERED else self._kernel
            messages = [finding.message for finding in findings]
            with suppressing_ours():
                messages += self._explain(described, findings)
            self._fail(described, messages, backend)

    def _explain(self, described: Described, findings: list[Finding]) -> list[str]:
        environment, kernel = describe_environment(self._device), self._kernel
        issues = [issue for issue in load_known_issues() if issue.applies_in(environment)]
        result = Result(case=described.case.id, backend=kernel, guard=None, status="fail", kernel=kernel)
        result.findings = findings
        mark_known(result, issues)
        messages = [f"kernel: {kernel}, on {environment.title}"]
        return messages + [f"known issue {each.id}: {each.explanation}" for each in issues if each.id == result.known]

    def _fail(self, described: Described, messages: list[str], backend: str = "") -> None:
        self._set_outcome(files.WRONG)
        self.recorder.first_wrong.setdefault(self._module, Line(module=self._module, wrong=messages))
        with suppressing_ours():
            self.recorder.writer.add_call(self._module, described, messages, backend)
        text = "\n".join([f"call {self._number:,}, in {self._module}: {described.case.id}", *messages])
        if not self.recorder.keep_going:
            raise WrongCall(text)
        if self.recorder.draft.loss:  # The report may not learn of the call.
            print(f"sdpa-harness: a call is wrong: {text}", file=sys.stderr)

    def _set_outcome(self, outcome: str) -> None:
        self.recorder.draft.count(self._module, self._kernel, outcome)
        self.recorder.draft.count(self._module, self._kernel, self._outcome, -1)
        self._outcome = outcome
