"""A kernel on one case's tensors, as the invariants see it: something to call again with changed values."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs, stored_once
from sdpa_harness.oracle.conventions import Conventions


@dataclass(frozen=True)
class Subject:
    problem: Problem
    inputs: Inputs
    conventions: Conventions
    call: Callable[..., dict[str, Tensor]]  # takes `backward`, `reseed` and `watched`

    def forward(self, *, reseed: bool = True) -> Tensor:
        return self.call(backward=False, reseed=reseed, watched=False)["out"]

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[Tensor]:
        """Yields Q, K or V to write to, and restores it. In place, so that the kernel sees the same layout."""
        stored = stored_once(self.inputs.views[name])
        original = stored.clone()
        try:
            yield stored
        finally:
            stored.copy_(original)


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Elementwise, with NaN equal to NaN."""
    return (one != other) & ((one == one) | (other == other))


def same(one: Tensor, other: Tensor) -> bool:
    return one.equal(other) or not differs(one, other).any()
