"""Recognizes twins: checks of one problem that make the same call of one of torch's kernels, and get the same bits.

`default` is the twin of the kernel that torch chooses, and `contiguous-qkv` makes twins of many layouts. Each makes its
own call, which is watched and judged. Once one of them has passed, the others do not repeat the invariants' calls.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from sdpa_cases.problem import Problem
from sdpa_harness import guards
from sdpa_harness.backends.base import Answer
from sdpa_harness.checks.calls import Setup
from sdpa_harness.oracle.compare import Oracle, Verdict
from sdpa_harness.results.records import CheckKey, avoids_a_kernel


@dataclass(frozen=True)
class Passed:
    key: CheckKey
    oracle: Oracle  # With dropout, it knows which weights were kept.
    verdict: Verdict  # The oracle gives this very object for the same bits.
    # Without gradients torch may choose another kernel, so these backends and guards alone have passed in inference.
    callers: set[tuple[str, str | None]] = field(default_factory=set)

    def covers_inference(self, setup: Setup) -> bool:
        key = setup.check.key
        return not setup.case.problem.grads or (key.backend, key.guard) in self.callers


@functools.lru_cache(maxsize=1)  # The checks of one problem follow each other.
def _passed(problem: Problem, device: torch.device) -> dict[Hashable, Passed]:
    return {}


def _identity(setup: Setup, answer: Answer) -> Hashable | None:
    """Returns all that settles the calls of the invariants, or None for a check that has to make its own."""
    case, guard = setup.case, setup.check.key.guard
    # A user's guard may do anything, and a search for races or for the effect of an earlier call needs every call.
    if not setup.backend.is_torchs_own or guard not in (None, *guards.BUILT_IN) or setup.repeat or case.after:
        return None
    if not (answer.kernel and answer.arguments):
        return None
    placements = case.placements()
    # The invariants write other values where a tensor is expanded, or shares its memory.
    aliasing = tuple((placements[name].shared, *(not stride for stride in placements[name].strides)) for name in "qkv")
    wrapper = None if guard and avoids_a_kernel(guard) else guard
    return answer.kernel, answer.arguments, placements.get("grad_out"), aliasing, wrapper


def earlier_twin(setup: Setup, answer: Answer) -> Passed | None:
    """A check is not its own twin, since it is made again to see whether it is flaky."""
    passed = _passed(setup.case.problem, setup.device).get(_identity(setup, answer))
    return passed if passed and passed.key != setup.check.key else None


def note_a_pass(setup: Setup, answer: Answer, oracle: Oracle, verdict: Verdict) -> None:
    if identity := _identity(setup, answer):
        key, passed = setup.check.key, _passed(setup.case.problem, setup.device)
        passed.setdefault(identity, Passed(key, oracle, verdict)).callers.add((key.backend, key.guard))
