"""A kernel on one case's tensors, as the invariants see it: something to call again with changed values."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from sdpa_cases.operands.tensors import Inputs, stored_once
from sdpa_cases.problem import Problem
from sdpa_harness.oracle.conventions import Conventions


@dataclass(frozen=True)
class Subject:
    problem: Problem
    inputs: Inputs
    conventions: Conventions
    call: Callable[..., dict[str, Tensor]]  # takes `backward`, `reseed` and `watched`
    restore: Callable[[str], None]  # gives Q, K or V its values back, and whatever shares its buffer

    def forward(self, *, reseed: bool = True) -> Tensor:
        return self.call(backward=False, reseed=reseed, watched=False)["out"]

    @contextlib.contextmanager
    def changing(self, names: str) -> Iterator[list[Tensor]]:
        """Yields some of Q, K and V to write to, and restores them. In place, so the kernel sees the same layout."""
        try:
            yield [stored_once(self.inputs.views[name]) for name in names]
        finally:
            with contextlib.suppress(RuntimeError):  # On a device that the kernel has ended, this would hide its error.
                for name in names:
                    self.restore(name)
