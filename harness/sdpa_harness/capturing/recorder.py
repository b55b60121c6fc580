"""Decides what becomes of each call that a listener reports: it is counted, recorded, and perhaps judged."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_cases.captured import Line
from sdpa_harness.backends.environment import with_platforms_arithmetic
from sdpa_harness.capturing import explanation
from sdpa_harness.capturing.counts import BACKWARD, RIGHT, WRONG, Tally
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.live_check import Judge, KeptSet, Rewinder, in_reach, nonfinite_input
from sdpa_harness.capturing.module_names import Places
from sdpa_harness.capturing.settings import Settings
from sdpa_harness.capturing.sighting import Sighting
from sdpa_harness.capturing.writer import Writer
from sdpa_harness.errors import WrongCall
from sdpa_harness.oracle.dropout import wrong_rate
from sdpa_harness.results.records import Finding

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
            wrong = explanation.of_findings(described, findings, self._kernel, self._backend, self._device)
            if self._sighting and explanation.needs_real_values(self._sighting, described):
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
