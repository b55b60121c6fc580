"""The steps and invariants that `pipeline` asks of each kind of case."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from sdpa_harness.backends.base import Answer, Backend
from sdpa_harness.checks.calls import Caller, Setup
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.results.records import Finding, Result

Watch = Callable[[], list[Finding]]  # It tells what has been done to the inputs since it was made.


def left_out(reason: str) -> Any:
    """Stands in for an invariant that a kind of case does not test."""

    def nothing(self: "Procedure") -> None:
        return None

    nothing.reason = reason  # type: ignore[attr-defined]
    return nothing


def wrong_kernel(backend: Backend, answer: Answer) -> Finding | None:
    if backend.forced_kernel in (None, answer.kernel):
        return None
    return Finding("wrong_kernel", f"{answer.kernel or 'no kernel'} ran, not {backend.forced_kernel}")


class Procedure(ABC):
    """How one kind of case is checked. The defaults are for a single call on the case's own tensors.

    The invariants are abstract, so each kind has to test them or say why it leaves them out.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.problem = setup, setup.case.problem
        self.answer = Answer()
        self.outputs: dict[str, Tensor] = {}  # Those of the answer that are fit to be judged.
        self.findings: list[Finding] = []
        self.ratio: float | None = None  # The largest error over budget, once the outputs are judged.

    def build(self) -> Iterator[None]:
        """Prepares the inputs, and yields once for each call that is to be judged."""
        self.caller = Caller(self.setup)
        yield

    def watch(self) -> Watch:
        return InputWatch.of(self.caller.inputs, self.caller.originals).findings

    def call(self) -> None:
        self.caller.answer(into=self.answer)

    @property
    def was_declined(self) -> bool:
        return "out" not in self.answer.outputs

    def check_forms(self) -> list[Finding]:
        """Sets `outputs`, and returns what is wrong with the type, shape, dtype or device of the others."""
        self.outputs, findings = self.caller.well_formed(self.answer)
        return findings

    @abstractmethod
    def judge(self) -> list[Finding]:
        """Holds the outputs against the reference."""

    def judge_forward(self) -> list[Finding]:
        """This is for a call whose backward has raised, since an excuse for that must not cover its output."""
        return []

    @property
    def is_worth_calling_again(self) -> bool:
        return True

    def annotate(self, result: Result) -> None:  # noqa: B027
        """Adds what only this kind of case records."""

    @abstractmethod
    def right_kernel(self) -> Finding | None:
        """A backend that forces a kernel has run that kernel."""

    @abstractmethod
    def repeatable(self) -> Finding | None:
        """A second call gives the same output, though all fresh memory holds NaN."""

    @abstractmethod
    def no_races(self) -> list[Finding] | None:
        """With `--repeat`, many further calls give the same output, and gradients that are all right."""

    @abstractmethod
    def inference(self) -> list[Finding] | None:
        """The output is right without gradients too, where a kernel may take another path."""

    @abstractmethod
    def fair_dropout(self) -> list[Finding] | None:
        """The kept weights are random, rescaled, and the same in the backward."""

    @abstractmethod
    def no_shared_state(self) -> list[Finding] | None:
        """The gradients are still right when another forward comes before the backward."""

    @abstractmethod
    def dv_sum(self) -> Finding | None:
        """dV sums over the keys to the sum of grad_out."""

    @abstractmethod
    def weights_sum(self) -> Finding | None:
        """With V = 1, the output is 1."""

    @abstractmethod
    def hidden_keys(self) -> Finding | None:
        """The values of hidden keys change nothing."""

    @abstractmethod
    def nan_propagates(self) -> Finding | None:
        """NaN in a live input reaches the output."""

    @abstractmethod
    def output_kept(self) -> Finding | None:
        """Later calls leave an earlier output alone."""
