"""The check of one ordinary call, which tests every invariant. One step of packed requests is such a call too."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Declined
from sdpa_harness.checks import dropout, invariants, twins
from sdpa_harness.checks.calls import ignoring_exceptions, in_inference
from sdpa_harness.checks.procedure import Procedure, wrong_kernel
from sdpa_harness.oracle import memory
from sdpa_harness.oracle.bits import Found, InputWatch, differs, same, which_are_same
from sdpa_harness.oracle.compare import Oracle, Verdict, as_plain_tensor, index_of_largest, renamed
from sdpa_harness.oracle.fingerprints import output_fingerprint
from sdpa_harness.results.records import UNREPEATABLE, Finding, Result


@functools.lru_cache(maxsize=1)  # The checks of one problem follow each other.
@torch.enable_grad()
def _oracle(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.confirm()
    return oracle


class Dense(Procedure):
    _verdict: Verdict
    _twin: twins.Passed | None = None

    def call(self) -> None:
        memory.dirty_allocator(self.caller.inputs)
        super().call()

    def judge(self) -> list[Finding]:
        if "out" not in self.outputs:
            return []
        self._oracle, self._subject = _oracle(self.problem, self.setup.device), self.caller.subject()
        twin = None if self.findings or self.answer.declined else twins.earlier_twin(self.setup, self.answer)
        if twin and twin.oracle.judge_once(self.outputs, self.caller.conventions) is twin.verdict:
            self._twin, self._oracle, self._verdict, self.ratio = twin, twin.oracle, twin.verdict, twin.verdict.ratio
            return []
        return [] if self.problem.dropout else self._compare()  # Dropout's reference needs the kept weights.

    def _compare(self) -> list[Finding]:
        self._verdict = self._oracle.judge_once(self.outputs, self.caller.conventions)
        self.ratio = self._verdict.ratio
        return self._verdict.findings

    def judge_forward(self) -> list[Finding]:
        if "out" not in self.answer.outputs or self.problem.dropout:
            return []
        outputs, malformed = self.caller.well_formed(Answer({"out": as_plain_tensor(self.answer.outputs["out"])}))
        oracle = _oracle(self.problem, self.setup.device)
        return malformed or oracle.judge_once(outputs, self.caller.conventions).findings

    @property
    def is_worth_calling_again(self) -> bool:
        return not (self._twin or self.answer.declined or any(each.kind in UNREPEATABLE for each in self.findings))

    def annotate(self, result: Result) -> None:
        result.padding_rows = None if self.ratio is None else self._verdict.padding_rows
        if result.status == "pass":
            result.fingerprint = self._once("fingerprint", lambda: output_fingerprint(self.outputs["out"]))
            twins.note_a_pass(self.setup, self.answer, self._oracle, self._verdict)

    def _once(self, question: str, find: Callable[[], Found]) -> Found:
        """Outputs with the same bits share a verdict, and so the answer to any question about them."""
        return self._oracle.memo.answer((question, self._verdict), [], find)

    def right_kernel(self) -> Finding | None:
        return wrong_kernel(self.setup.backend, self.answer)

    def repeatable(self) -> Finding | None:
        try:
            with memory.nan_in_new_tensors():
                self._changed: dict[str, Tensor] = memory.changed_in_another_call(self._subject, self.outputs)
        except Declined:  # oneDNN declines in deterministic mode, and the other invariants still apply to it.
            self._changed = memory.changed_in_another_call(self._subject, self.outputs)
        return memory.repeats(self._subject, self.outputs, self._changed)

    def no_races(self) -> list[Finding] | None:
        if not (calls := self.setup.repeat) or self._verdict.findings:
            return None
        least, greatest = self.caller.extremes(calls)
        for name in [name for name in least if name not in self.problem.gradients]:
            # One NaN among the calls makes both extremes NaN.
            if (
                moved := differs(least[name], greatest[name]) | (least[name].isnan() > self.outputs[name].isnan())
            ).any():
                at = index_of_largest(moved)
                span = f"from {float(least[name][at])!r} to {float(greatest[name][at])!r}"
                return [Finding("not_repeatable", f"in {calls:,} more calls, {name}{list(at)} ranged {span}", name, at)]
        for extreme in (least, greatest):  # Atomics may reorder a gradient's sums, so its bits may differ.
            if found := self._oracle.judge(extreme, self.caller.conventions, aggregates=False).findings:
                return [renamed(each, "not_repeatable", f"in one of {calls:,} more calls") for each in found]
        return None

    def inference(self) -> list[Finding] | None:
        problem, is_judged = self.problem, "out" in self.outputs
        if self._twin and self._twin.covers_inference(self.setup):
            return None
        if problem.dropout or any(each.kind in UNREPEATABLE for each in self.findings):
            return None  # Without gradients, dropout may keep other weights.
        if is_judged and any(each.tensor not in problem.gradients for each in self._verdict.findings):
            return None  # It would only repeat the finding.
        if not is_judged and (not problem.grads or self.setup.backend.takes.objection(problem)):
            return None
        watch = InputWatch.of(self.caller.inputs, self.caller.originals)
        # A call that ends the context cannot be repeated to learn its kernel, so it is watched where that may be new.
        may_move = not is_judged or (bool(problem.grads) and self.setup.backend.chooses_a_kernel)
        outputs, found = self.caller.well_formed(self.caller.infer(watched=may_move))
        pairs = [(each, self.outputs[name]) for name, each in outputs.items()] if is_judged else []
        damage, is_equal = watch.findings_and_equality(pairs)
        if "out" in outputs and not (is_judged and (is_equal or all(which_are_same(pairs)))):
            found += _oracle(problem, self.setup.device).judge_once(outputs, self.caller.conventions).findings
        found = [renamed(each, each.kind, "in inference") for each in found + damage]
        kernel = self.caller.infer(watched=True).kernel if found else None
        for each in found:
            each.in_inference, each.call, each.kernel = True, in_inference(self.setup.case).id, kernel
        return found

    def fair_dropout(self) -> list[Finding] | None:
        if not self.problem.dropout:
            return None
        recovered = dropout.examine(self._subject, self._oracle)
        self._oracle = recovered.oracle
        found = self._compare()
        if self._out_is_right:
            context = "the gradients do not follow the weights that the forward kept"
            found = [renamed(each, "dropout_backward", context) if each.kind == "mismatch" else each for each in found]
        return recovered.findings + found

    def no_shared_state(self) -> list[Finding] | None:
        """The second call of `repeatable` had another forward before its backward."""
        if not self._changed or self._verdict.findings:
            return None
        later = {**self.outputs, **self._changed, "out": self.outputs["out"]}
        found = self._oracle.judge_once(later, self.caller.conventions).findings
        return [renamed(each, "shared_state", "with another forward before the backward") for each in found]

    # Where the comparison has failed already, the next four run only if they can tell something new.

    @property
    def _out_is_right(self) -> bool:
        return all(each.tensor != "out" for each in self._verdict.findings)

    def dv_sum(self) -> Finding | None:
        if any(each.kind == "lost_normalizer" for each in self._verdict.findings):
            return None
        return self._once("dv_sum", lambda: invariants.dv_sums_to_grad_out(self.outputs, self._verdict.expectation))

    def weights_sum(self) -> Finding | None:
        if not self._out_is_right and any(each.kind == "nonfinite" for each in self._verdict.findings):
            return None
        return invariants.weights_sum_to_one(self._subject, self._verdict.expectation)

    def hidden_keys(self) -> Finding | None:
        if not self._out_is_right:
            return None
        return invariants.hidden_keys_change_nothing(self._subject, self._oracle.operands, self._verdict.expectation)

    def nan_propagates(self) -> Finding | None:
        trials: list[invariants.NanTrial] = []
        # A kernel that refuses NaN aloud does not hide it. The trials before its refusal still count.
        with ignoring_exceptions(self.setup.device), contextlib.suppress(Declined):
            trials.extend(invariants.nan_trials(self._subject, self._verdict.expectation) if self._out_is_right else ())
        return invariants.nan_reaches_the_output(trials)

    def output_kept(self) -> Finding | None:
        if same(self.answer.outputs["out"].detach().reshape_as(self.outputs["out"]), self.outputs["out"]):
            return None
        return Finding("output_overwritten", "a later call changed the output of this one", tensor="out")
