"""Holds a check's first call of the kernel and its verdict, from which all invariants start."""

import functools

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_harness.backends import CallResult, Declined
from sdpa_harness.backends.process_state import deterministic_mode
from sdpa_harness.checks.calls import Caller
from sdpa_harness.oracle.bits import which_are_same
from sdpa_harness.oracle.compare import Oracle, Verdict
from sdpa_harness.oracle.dropout import Dropout, check_weights, recover_weights


@functools.lru_cache(maxsize=1)  # The checks of one problem run consecutively.
@torch.enable_grad()
def _oracle_for(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.check_reference()
    return oracle


class FirstCall:
    """A check's first call, and all that the invariants share.

    What is costly is computed when it is first asked for, so no invariant relies on another having run.
    """

    def __init__(self, caller: Caller, result: CallResult, outputs: dict[str, Tensor]) -> None:
        self.caller, self.problem, self.result = caller, caller.problem, result
        self.outputs = outputs  # These are copies at rank 4. There are none if the call was declined.

    @functools.cached_property
    def dropout(self) -> Dropout:
        oracle, conventions = _oracle_for(self.problem, self.caller.setup.device), self.caller.conventions
        with self.caller.changing("qv") as (q, v):
            q.zero_()  # Otherwise a weight that underflows would look dropped.
            weights = recover_weights(v, self.caller.forward)
        return oracle.memo.get(("dropout", conventions), [weights], lambda: check_weights(weights, oracle, conventions))

    @functools.cached_property
    def oracle(self) -> Oracle:
        return self.dropout.oracle if self.problem.dropout else _oracle_for(self.problem, self.caller.setup.device)

    @functools.cached_property
    def verdict(self) -> Verdict:
        return self.oracle.judge_once(self.outputs, self.caller.conventions)

    @property
    def has_verdict(self) -> bool:
        """With dropout, a check can end before there is a reference to compare with."""
        return "verdict" in vars(self)

    @property
    def out_is_right(self) -> bool:
        return all(each.tensor != "out" for each in self.verdict.findings)

    @functools.cached_property
    def changed_outputs(self) -> dict[str, Tensor]:
        """The outputs that differ in a second call, with NaN in new tensors and another forward before its backward."""
        call_again = functools.partial(self.caller.call_again, backward=bool(self.problem.grads), records_kernel=False)
        try:
            with deterministic_mode(strict=False):
                again = call_again()
        except Declined:  # oneDNN declines in deterministic mode, and the other invariants still apply to it.
            again = call_again()
        unchanged = which_are_same([(tensor, self.outputs[name]) for name, tensor in again.items()])
        return {name: again[name] for name, is_same in zip(again, unchanged, strict=True) if not is_same}
