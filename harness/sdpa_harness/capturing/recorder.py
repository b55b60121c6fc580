"""Defines how a listener reports an attention call.

Writes a program's distinct calls to a capture, within its limits.

Says what is known of a wrong call: its findings, its kernel, a known issue, and whether its values matter.

Decides what becomes of each call that a listener reports: it is counted, recorded, and perhaps judged.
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

from sdpa_cases import Case, CaseError, captured
from sdpa_cases.axes import MASK_DEFAULTS
from sdpa_cases.captured import Line
from sdpa_harness.backends.environment import describe_environment, with_platforms_arithmetic
from sdpa_harness.capturing import files
from sdpa_harness.capturing.counts import BACKWARD, RIGHT, WRONG, Tally
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import Judge, KeptSet, Rewinder, in_reach, nonfinite_input
from sdpa_harness.capturing.module_names import Places
from sdpa_harness.capturing.settings import Settings
from sdpa_harness.errors import WrongCall
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.dropout import wrong_rate
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding, Result


@dataclass(frozen=True)
class Sighting:
    call: Call  # Its tensors are plain ones.
    kernel: str
    backend: str = ""  # This backend of ours replays the call, if it does not have the kernel's name.
    conventions: Conventions = field(default_factory=Conventions)
    # This adds what is costly to spell out, such as a mask. It raises CaseError if no SDPA call means the same.
    complete: Callable[[Call], Call] = lambda call: call
    again: Callable[[Call], Tensor] | None = None  # This runs the same kernel on other tensors.
    shows_weights: bool = False  # The listener will hand over which weights dropout kept.
    path: str | None = None  # Dynamo's spelling of the calling module, where compiled code has no frame for it.

    @property
    def form(self) -> Hashable:
        """All that decides a kernel's code path, short of the values."""
        tensors = self.call.tensors.values()
        layouts = [
            (each.shape, each.stride(), each.dtype, each.data_ptr() % 16, each.requires_grad) for each in tensors
        ]
        return (self.kernel, *layouts, *(each for each in self.call.options.items() if each[0] != "attn_mask"))


MAX_CASES = 5000


class Writer:
    def __init__(self, path: Path, values: bool) -> None:
        self._path, self.stores_values, self._lock = path, values, threading.RLock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]
        self._modules: dict[str, set[str]] = {}  # These modules made each case.
        self._patterns: set[bytes] = set()
        self._notes: set[tuple[str, str]] = set()
        self._bytes = self._values_bytes = 0

    def record(self, module: str, described: Described, wrong: list[str] | None = None, backend: str = "") -> None:
        """`backend` is the one that would replay a wrong call."""
        case_id, pattern = described.case.id, described.pattern
        with self._lock:
            if not wrong and module in self._modules.get(case_id, ()):
                return
            full = len(self._modules) >= MAX_CASES or self._bytes > captured.MAX_FILE_BYTES // 2
            if not wrong and full and case_id not in self._modules:
                self.note(
                    "", f"later calls not recorded: a capture holds at most {MAX_CASES:,} distinct ones, in 128 MB"
                )
                return
            self._modules.setdefault(case_id, set()).add(module)
            line = Line(module=module, case=case_id, note=described.note, wrong=wrong or [], backend=backend)
            line.data = self._stored(module, described) if self.stores_values and described.values else None
            if pattern is not None and (name := captured.digest(pattern).encode()) not in self._patterns:
                self._patterns.add(name)
                line.pattern = zlib.compress(pattern)
            self._bytes += files.append(self._path, line)

    def note(self, module: str, note: str) -> None:
        if (module, note) not in self._notes and len(self._notes) < MAX_CASES:
            self._notes.add((module, note))
            files.append(self._path, Line(module=module, note=note))

    def _stored(self, module: str, described: Described) -> str | None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in described.values.values())
        if self._values_bytes + size > captured.MAX_VALUES_BYTES or described.case.problem.huge:
            self.note("", f"some values not stored: the limit is {captured.MAX_VALUES_BYTES // 2**30} GB")
            return None
        if name := nonfinite_input(described.values):
            self.note(module, f"values not stored: {name} holds NaN or infinity")
            return None
        self._values_bytes += size
        copies = {
            name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each)
            for name, each in described.values.items()
        }
        return files.store_values(self._path, safetensors.torch.save(copies))


def of_findings(
    described: Described, findings: list[Finding], kernel: str, backend: str, device: torch.device
) -> list[str]:
    environment = describe_environment(device)
    issues = [issue for issue in load_known_issues() if issue.applies_in(environment)]
    result = Result(case=described.case.id, backend=backend, guard=None, status="fail", kernel=kernel)
    result.findings = findings
    mark_known(result, issues)
    known = [f"known issue {each.id}: {each.explanation}" for each in issues if each.id == result.known]
    return [*(finding.message for finding in findings), f"kernel: {kernel}, on {environment.title}", *known]


def needs_real_values(sighting: Sighting, described: Described) -> bool:
    """Returns whether the forward is right when generated values take the place of Q, K and V, in the same layouts.

    Unlike a replay, this sees whatever the program has patched or set.
    """
    call, problem = sighting.call, described.case.problem
    if not sighting.again or not described.values or described.note or problem.dropout or problem.is_empty:
        return False
    unmasked = {name: each for name, each in described.case.axes().items() if name not in MASK_DEFAULTS}
    try:
        inputs = Case.of(**unmasked | {"mask": "none", "pattern": "", "mask_layout": "contiguous"}).inputs(
            call.q.device
        )
    except CaseError:
        return False
    out = sighting.again(call.mapped(torch.Tensor.detach).holding(q=inputs.q, k=inputs.k, v=inputs.v))
    if out.shape != described.out_shape:
        return False
    oracle = Oracle(problem, call.q.device, given=described.values | inputs.views)
    outputs = {"out": out.reshape(problem.shape("grad_out"))}
    return not oracle.judge(outputs, sighting.conventions, aggregates=False).findings


_MAX_FORMS = 2**16  # Beyond this many, the recorder forgets which forms of call it has met.


class Recorder:
    def __init__(self, path: Path, counts: Path, settings: Settings) -> None:
        self.settings, self.writer, self.tally = settings, Writer(path, settings.values), Tally(counts)
        self.calls = 0
        self.wrong: dict[str, Line] = {}  # This is each module's first wrong call.
        self._places, self._forms, self._calls_by_module = Places(), set[Hashable](), Counter[str]()

    def count(self, kernel: str, why_not_recorded: str, path: str | None = None) -> None:
        self.calls += 1
        self._leave_out(self._places.current(path), kernel, why_not_recorded)

    def see(self, sighting: Sighting) -> "Examination | None":
        """Takes a call, if possible before its kernel runs, which may crash. Returns what awaits its results."""
        self.calls += 1
        module, q = self._places.current(sighting.path), sighting.call.q
        if q.is_cuda and torch.cuda.is_current_stream_capturing():  # Reading a tensor would abort the graph.
            self._leave_out(module, sighting.kernel, "it is made in a CUDA graph, whose replays cannot be seen")
            return None
        if not self._is_sampled(module, sighting):
            self.tally.add((module, sighting.kernel, "it is not in the sample"))
            return None
        try:
            described = describe(sighting.complete(sighting.call))
        except CaseError as error:
            self._leave_out(module, sighting.kernel, str(error))
            return None
        self.writer.record(module, described)
        return Examination(self, module, sighting, described)

    def _leave_out(self, module: str, kernel: str, reason: str) -> None:
        self.tally.add((module, kernel, reason))
        self.writer.note(module, f"not recorded: {reason}")

    def _is_sampled(self, module: str, sighting: Sighting) -> bool:
        """Each module has its own turn. With one count for all, the same layer could be the Nth in every step."""
        if self.settings.sample == 1:
            return True
        if len(self._forms) > _MAX_FORMS:
            self._forms.clear()
        turn, forms = self._calls_by_module[module], len(self._forms)
        self._calls_by_module[module] += 1
        self._forms.add(sighting.form)
        return len(self._forms) > forms or turn % self.settings.sample == 0


class Examination:
    """Follows one recorded call through its forward and its backward."""

    def __init__(self, recorder: Recorder, module: str, sighting: Sighting, described: Described) -> None:
        self._recorder, self._module, self._number = recorder, module, recorder.calls
        self._kernel, self._backend = sighting.kernel, sighting.backend or sighting.kernel
        self._described = described if recorder.writer.stores_values else replace(described, values={})
        self._device, self._rate = sighting.call.q.device, sighting.call.options.get("dropout_p", 0.0)
        self._outcome, self._counted_backward = "it did not return", False
        recorder.tally.add((module, self._kernel, self._outcome))
        self.judge: Judge | None = None
        # These hold the program's tensors, so they are let go after the forward.
        self._sighting: Sighting | None = None
        self._rewinder: Rewinder | None = None
        if reason := self._why_unjudged(sighting, described):
            self._move_to(reason)
        elif name := nonfinite_input(described.values):
            self._blame_earlier(name, described)
        else:
            conventions = with_platforms_arithmetic(sighting.conventions, self._device)
            self.judge, self._sighting = Judge(described, conventions, self._on_verdict), sighting
            if self._rate and sighting.again:
                self._rewinder = Rewinder(sighting.call, sighting.again)

    def _why_unjudged(self, sighting: Sighting, described: Described) -> str | None:
        reasons = {
            "no check was asked for": not self._recorder.settings.check,
            "it is huge": described.case.problem.huge,
            "it drops every weight": self._rate >= 1,
            "its dropout cannot be repeated": self._rate and not (sighting.again or sighting.shows_weights),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _blame_earlier(self, name: str, described: Described) -> None:
        if self._recorder.wrong and self._recorder.settings.keep_going:
            self._move_to("its inputs hold NaN or infinity, after a wrong call")
        else:
            self._backend = ""
            self._blame(described, [f"{name} holds NaN or infinity before this call, so the cause lies earlier"])

    def withdraw(self) -> None:
        """Takes the call out of the counts, since it will be reported again."""
        self._recorder.tally.add((self._module, self._kernel, self._outcome), -1)
        self.judge = None

    def report_a_device_fault(self) -> None:
        if self.judge and self.judge.reports_a_fault(self.judge.described):
            self.judge = None

    def forward(self, out: Tensor, kept: Tensor | None = None) -> None:
        """`kept` tells which weights dropout kept, where the listener can see them."""
        try:
            if self.judge:
                self._judge_forward(self.judge, out, kept)
        finally:
            self._sighting = self._rewinder = None

    def _judge_forward(self, judge: Judge, out: Tensor, kept: Tensor | None) -> None:
        problem = judge.described.case.problem
        if self._rewinder and not problem.is_empty:
            if not self._rewinder.gives(out):
                self._move_to("its dropout cannot be repeated")
                return
            kept = self._rewinder.kept()
            if finding := wrong_rate(in_reach(kept, judge.described), self._rate):
                self._on_verdict(judge.described, [finding], math.inf)
                return
        judge.forward(out, None if kept is None else KeptSet(kept, problem.score_shape, self._rate))

    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None:
        try:
            self._recorder.writer.record(self._module, self._described.with_backward(learned, grad_out))
        except CaseError as error:
            self._recorder.writer.note(self._module, f"backward not recorded: {error}")
        else:
            if self.judge:
                self.judge.start_backward(learned, grad_out)

    def gradient(self, name: str, found: Tensor) -> None:
        if self.judge:
            self.judge.gradient(name, found)

    def _on_verdict(self, described: Described, findings: list[Finding], _: float) -> None:
        is_backward = bool(described.case.problem.grads)
        if is_backward and not self._counted_backward:
            self._counted_backward = True
            self._recorder.tally.add((self._module, self._kernel, BACKWARD))
        if not findings:
            if not is_backward:
                self._move_to(RIGHT)
        elif self._module in self._recorder.wrong and self._recorder.settings.keep_going:
            self._move_to(WRONG)
        else:
            wrong = of_findings(described, findings, self._kernel, self._backend, self._device)
            if self._sighting and needs_real_values(self._sighting, described):
                wrong.append("the kernel is right on generated values, so the fault shows only with the real values")
            self._blame(described, wrong)

    def _blame(self, described: Described, wrong: list[str]) -> None:
        self._move_to(WRONG)
        self._recorder.wrong.setdefault(self._module, Line(module=self._module, wrong=wrong))
        self._recorder.writer.record(self._module, described, wrong, self._backend)
        if not self._recorder.settings.keep_going:
            raise WrongCall("\n".join([f"call {self._number:,}, in {self._module}: {described.case.id}", *wrong]))

    def _move_to(self, outcome: str) -> None:
        self._recorder.tally.add((self._module, self._kernel, outcome))
        self._recorder.tally.add((self._module, self._kernel, self._outcome), -1)
        self._outcome = outcome
