"""The check of one ordinary call, which tests every invariant. One step of packed requests is such a call too."""

import functools

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Declined
from sdpa_harness.checks.calls import ignoring_exceptions
from sdpa_harness.checks.procedure import Procedure, wrong_kernel
from sdpa_harness.oracle import dropout, invariants, memory
from sdpa_harness.oracle.bits import same
from sdpa_harness.oracle.compare import as_plain_tensor, renamed
from sdpa_harness.oracle.fingerprints import output_fingerprint
from sdpa_harness.oracle.judge import Oracle, Verdict
from sdpa_harness.results.records import UNREPEATABLE, Finding, Result


@functools.lru_cache(maxsize=1)  # The checks of one problem follow each other.
@torch.enable_grad()
def _oracle(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.confirm()
    return oracle


class Dense(Procedure):
    _verdict: Verdict

    def call(self) -> None:
        memory.dirty_allocator(self.caller.inputs)
        super().call()

    def judge(self) -> list[Finding]:
        if "out" not in self.outputs:
            return []
        self._oracle, self._subject = _oracle(self.problem, self.setup.device), self.caller.subject()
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
        return not self.answer.declined and not any(each.kind in UNREPEATABLE for each in self.findings)

    def annotate(self, result: Result) -> None:
        result.padding_rows = None if self.ratio is None else self._verdict.padding_rows
        if result.status == "pass":
            out, memo = self.answer.outputs["out"], self._verdict.expectation.memo
            result.fingerprint = memo.answer("fingerprint", [out], lambda: output_fingerprint(out))

    def right_kernel(self) -> Finding | None:
        return wrong_kernel(self.setup.backend, self.answer)

    def repeatable(self) -> Finding | None:
        try:
            with memory.nan_in_new_tensors():
                self._changed: dict[str, Tensor] = memory.changed_in_another_call(self._subject, self.outputs)
        except Declined:  # oneDNN declines in deterministic mode, and the other invariants still apply to it.
            self._changed = memory.changed_in_another_call(self._subject, self.outputs)
        return memory.repeats(self._subject, self.outputs, self._changed)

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
        return invariants.dv_sums_to_grad_out(self.outputs, self._verdict.expectation)

    def weights_sum(self) -> Finding | None:
        if not self._out_is_right and any(each.kind == "nonfinite" for each in self._verdict.findings):
            return None
        return invariants.weights_sum_to_one(self._subject, self._verdict.expectation)

    def hidden_keys(self) -> Finding | None:
        if not self._out_is_right:
            return None
        return invariants.hidden_keys_change_nothing(self._subject, self._oracle.operands, self._verdict.expectation)

    def nan_propagates(self) -> Finding | None:
        with ignoring_exceptions(self.setup.device):  # A kernel that refuses NaN aloud does not hide it.
            if self._out_is_right:
                return invariants.nan_reaches_the_output(self._subject, self._verdict.expectation)
        return None

    def output_kept(self) -> Finding | None:
        if same(self.answer.outputs["out"].detach().reshape_as(self.outputs["out"]), self.outputs["out"]):
            return None
        return Finding("output_overwritten", "a later call changed the output of this one", tensor="out")
