"""Counts each attention call that a hook reports, and writes it to the capture (the file of a program's calls).

With `check`, each call is also judged: its output and gradients are compared with the float64 reference.
"""

import math
import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from sdpa_cases import CaseError, captured
from sdpa_cases.captured import Line
from sdpa_harness.backends.environment import describe_environment, with_platform_rounding
from sdpa_harness.capturing import files
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import LiveCheck, check_dropout_rate, dropout_probe, nonfinite_input
from sdpa_harness.capturing.module_names import ModuleNames
from sdpa_harness.errors import WrongCall
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding, Result

MAX_CASES = 5000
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


class CaptureWriter:
    """Appends each module's distinct calls to a capture, within the capture's size limits."""

    def __init__(self, path: Path, stores_values: bool) -> None:
        self._path, self.stores_values, self._lock = path, stores_values, threading.RLock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]
        self._modules_by_case: dict[str, set[str]] = {}
        self._patterns: set[str] = set()
        self._notes: set[tuple[str, str]] = set()
        self._bytes = self._values_bytes = 0

    def add_call(self, module: str, described: Described, wrong: Sequence[str] = (), backend: str = "") -> None:
        """A wrong call is always written, with its messages and the backend that would replay it."""
        case_id, pattern = described.case.id, described.pattern
        with self._lock:
            if not wrong and module in self._modules_by_case.get(case_id, ()):
                return
            is_full = len(self._modules_by_case) >= MAX_CASES or self._bytes > captured.MAX_FILE_BYTES // 2
            if not wrong and is_full and case_id not in self._modules_by_case:
                limit = f"a capture holds at most {MAX_CASES:,} distinct ones, in 128 MB"
                self.add_note("", f"later calls not recorded: {limit}")
                return
            self._modules_by_case.setdefault(case_id, set()).add(module)
            line = Line(module=module, case=case_id, note=described.note, wrong=list(wrong), backend=backend)
            if self.stores_values and described.values:
                line.data = self._store_values(module, described)
            if pattern is not None and (digest := captured.digest(pattern)) not in self._patterns:
                self._patterns.add(digest)
                line.pattern = zlib.compress(pattern)
            self._bytes += files.append(self._path, line)

    def add_note(self, module: str, note: str) -> None:
        if (module, note) not in self._notes and len(self._notes) < MAX_CASES:
            self._notes.add((module, note))
            files.append(self._path, Line(module=module, note=note))

    def _store_values(self, module: str, described: Described) -> str | None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in described.values.values())
        if self._values_bytes + size > captured.MAX_VALUES_BYTES or described.case.problem.huge:
            self.add_note("", f"some values not stored: the limit is {captured.MAX_VALUES_BYTES // 2**30} GB")
            return None
        if name := nonfinite_input(described.values):
            self.add_note(module, f"values not stored: {name} holds NaN or infinity")
            return None
        self._values_bytes += size
        tensors = described.values.items()
        copies = {name: each.new_empty(each.shape, device="cpu").copy_(each) for name, each in tensors}
        return files.store_values(self._path, safetensors.torch.save(copies))


class Recorder:
    """Records one process's calls for one capture. `sdpa_harness.capture` explains the options."""

    def __init__(
        self, path: Path, counters: Path, values: bool, check: bool, keep_going: bool, sample: int, backend: str | None
    ) -> None:
        self.writer, self.counter = CaptureWriter(path, values), files.CallCounter(counters)
        self.check, self.keep_going, self.sample, self.backend = check, keep_going, sample, backend
        self.calls = 0
        self.first_wrong: dict[str, Line] = {}  # The keys are modules.
        self._names, self._signatures, self._calls_by_module = ModuleNames(), set[Hashable](), Counter[str]()

    def skip(self, kernel: str, reason: str, module_path: str | None) -> None:
        """Counts a call that cannot be recorded, and notes why."""
        self.calls += 1
        module = self._names.current(module_path)
        self.counter.add(module, kernel, reason)
        self.writer.add_note(module, f"not recorded: {reason}")

    def record(self, observed: ObservedCall) -> "RecordedCall | None":
        """Returns None if the call is only counted. Where they can, hooks call this before a kernel can crash."""
        module = self._names.current(observed.module_path)
        try:
            # Reading a tensor would abort the capture of a CUDA graph.
            if observed.call.q.is_cuda and torch.cuda.is_current_stream_capturing():
                raise CaseError("it is made in a CUDA graph, whose replays cannot be seen")
            if not self._is_sampled(module, observed):
                self.calls += 1
                self.counter.add(module, observed.kernel, "it is not in the sample")
                return None
            described = describe(observed.complete(observed.call))
        except CaseError as error:
            self.skip(observed.kernel, str(error), observed.module_path)
            return None
        self.calls += 1
        self.writer.add_call(module, described)
        return RecordedCall(self, module, observed, described)

    def _is_sampled(self, module: str, observed: ObservedCall) -> bool:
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
    """Follows one recorded call through its forward and its backward, and counts it under its latest outcome."""

    def __init__(self, recorder: Recorder, module: str, observed: ObservedCall, described: Described) -> None:
        self._recorder, self._module, self._number, self._kernel = recorder, module, recorder.calls, observed.kernel
        self._described = described if recorder.writer.stores_values else replace(described, values={})
        self._device, self._dropout_p = observed.call.q.device, observed.call.options.get("dropout_p", 0.0)
        self._outcome, self._counted_backward = "it did not return", False
        recorder.counter.add(module, self._kernel, self._outcome)
        self.check: LiveCheck | None = None
        self._probe: Callable[[Tensor], Tensor | None] | None = None
        if not recorder.check:
            self._set_outcome("no check was asked for")
        elif described.case.problem.huge:
            self._set_outcome("it is huge")
        elif self._dropout_p >= 1:
            self._set_outcome("it drops every weight")
        elif self._dropout_p and not (observed.rerun or observed.reports_dropout):
            self._set_outcome("its dropout cannot be repeated")
        elif name := nonfinite_input(described.values):
            if recorder.first_wrong and recorder.keep_going:
                self._set_outcome("its inputs hold NaN or infinity, after a wrong call")
            else:
                self._fail(described, [f"{name} holds NaN or infinity before this call, so the cause lies earlier"])
        else:
            conventions = with_platform_rounding(observed.conventions, self._device)
            self.check = LiveCheck(described, conventions, self._on_verdict)
            if self._dropout_p and observed.rerun and not described.case.problem.is_empty:
                self._probe = dropout_probe(observed.call, observed.rerun)

    def cancel(self) -> None:
        """Takes the call out of the counts, since it will be reported again."""
        self._recorder.counter.add(self._module, self._kernel, self._outcome, -1)
        self.check = None

    def check_device(self) -> None:
        if self.check and self.check.report_device_fault(self.check.described):
            self.check = None

    def forward(self, out: Tensor, kept: Tensor | None = None) -> None:
        """`kept` tells which weights dropout kept, where the hook can see them."""
        probe, self._probe = self._probe, None  # The probe holds the program's tensors, so release it early.
        if not self.check:
            return
        if probe:
            if (kept := probe(out)) is None:
                self._set_outcome("its dropout cannot be repeated")
                return
            if finding := check_dropout_rate(kept, self.check.described, self._dropout_p):
                self._on_verdict(self.check.described, [finding], math.inf)
                return
        self.check.forward(out, kept, self._dropout_p)

    def start_backward(self, needs_grad: Sequence[str], grad_out: Tensor) -> None:
        try:
            self._recorder.writer.add_call(self._module, self._described.with_backward(needs_grad, grad_out))
        except CaseError as error:
            self._recorder.writer.add_note(self._module, f"backward not recorded: {error}")
            return
        if self.check:
            self.check.start_backward(needs_grad, grad_out)

    def gradient(self, name: str, gradient: Tensor | None) -> None:
        if self.check:
            self.check.gradient(name, gradient)

    def _on_verdict(self, described: Described, findings: list[Finding], _ratio: float) -> None:
        is_backward = bool(described.case.problem.grads)
        if is_backward and not self._counted_backward:
            self._counted_backward = True
            self._recorder.counter.add(self._module, self._kernel, files.BACKWARD)
        if findings and self._module in self._recorder.first_wrong and self._recorder.keep_going:
            self._set_outcome(files.WRONG)
        elif findings:
            self._fail(described, self._explain(described, findings), backend=self._kernel)
        elif not is_backward:
            self._set_outcome(files.RIGHT)

    def _explain(self, described: Described, findings: list[Finding]) -> list[str]:
        environment, kernel = describe_environment(self._device), self._kernel
        issues = [issue for issue in load_known_issues() if issue.applies_in(environment)]
        result = Result(case=described.case.id, backend=kernel, guard=None, status="fail", kernel=kernel)
        result.findings = findings
        mark_known(result, issues)
        messages = [*(finding.message for finding in findings), f"kernel: {kernel}, on {environment.title}"]
        return messages + [f"known issue {each.id}: {each.explanation}" for each in issues if each.id == result.known]

    def _fail(self, described: Described, messages: list[str], backend: str = "") -> None:
        self._set_outcome(files.WRONG)
        self._recorder.first_wrong.setdefault(self._module, Line(module=self._module, wrong=messages))
        self._recorder.writer.add_call(self._module, described, messages, backend)
        if not self._recorder.keep_going:
            raise WrongCall("\n".join([f"call {self._number:,}, in {self._module}: {described.case.id}", *messages]))

    def _set_outcome(self, outcome: str) -> None:
        self._recorder.counter.add(self._module, self._kernel, outcome)
        self._recorder.counter.add(self._module, self._kernel, self._outcome, -1)
        self._outcome = outcome
