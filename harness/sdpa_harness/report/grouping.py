"""Groups results by what they share, so that two hundred failures read as one line."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sdpa_cases.case import AXES, Case
from sdpa_cases.problem import SIZES
from sdpa_harness.results.records import EXECUTED, Result

MAX_TRAITS = 4


@dataclass(frozen=True)
class Group:
    title: str
    count: int
    example: Result  # the smallest


def group_results(
    results: Iterable[Result], everything: Sequence[Result], label: Callable[[Result], str]
) -> list[Group]:
    """One group for each backend, guard and label, the largest first. `everything` shows what sets a group apart."""
    members: dict[tuple[str, str | None, str], list[Result]] = {}
    for result in results:
        members.setdefault((result.backend, result.guard, label(result)), []).append(result)
    groups = []
    for (backend, guard, text), group in members.items():
        passing = [
            other for other in everything if (other.backend, other.guard, other.status) == (backend, guard, "pass")
        ]
        who = f"{backend} with {guard}" if guard else backend
        traits = _telling_traits(group, passing) if group[0].status in EXECUTED else []
        groups.append(Group(f"{', '.join([who, *traits])}: {text}", len(group), min(group, key=size)))
    return sorted(groups, key=lambda group: (-group.count, group.title))


def size(result: Result) -> tuple[int, int, str]:
    problem = case_of(result.case).problem
    return (math.prod(problem.score_shape) * problem.head_dim, len(result.case), result.case)


def short_reason(result: Result) -> str:
    """Why a check was not executed, without the sizes that torch's reasons go on to quote."""
    return re.split(r"[.,] (?:Got|but got)|\. ", result.reason or "")[0][:150]


def _telling_traits(group: Sequence[Result], passing: Sequence[Result]) -> list[str]:
    """The few traits that all of the group has, chosen one by one to rule out the most passing checks."""
    shared = frozenset.intersection(*(_traits(result.case) for result in group))
    lookalikes = [_traits(result.case) for result in passing]
    chosen: list[str] = []
    while shared and lookalikes and len(chosen) < MAX_TRAITS:
        counts = Counter(trait for traits in lookalikes for trait in traits & shared)
        best = min(shared, key=lambda trait: (counts[trait], trait))
        if counts[best] == len(lookalikes):
            break
        chosen.append(best)
        lookalikes = [traits for traits in lookalikes if best in traits]
    return chosen


@functools.cache
def case_of(case_id: str) -> Case:
    return Case.from_id(case_id)


@functools.cache
def _traits(case_id: str) -> frozenset[str]:
    case = case_of(case_id)
    problem, placements = case.problem, case.placements()
    masked = problem.mask != "none"
    named: dict[str, Any] = {
        axis: value
        for axis, value in case.axes().items()
        if value != AXES[axis]
        and axis not in (*SIZES, "dtype", "causal", "grads", "seed", "after")
        and not axis.endswith("_overlap")
    }
    flags = {
        problem.dtype: True,
        "causal": problem.causal,
        "backward": bool(problem.grads),
        "masked": masked,
        "bool mask": masked and problem.mask_dtype == "bool",
        "mask's query dim is 1": masked and placements["mask"].shape[-2:-1] == (1,),
        "mask's key dim is 1": masked and placements["mask"].shape[-1] == 1,
        "K and V strides differ": placements["k"].strides != placements["v"].strides,
        "GQA": problem.kv_heads != problem.heads,
        "Dv != D": problem.v_dim != problem.head_dim,
        "Lq < Lk": problem.q_len < problem.kv_len,
        "Lq > Lk": problem.q_len > problem.kv_len,
        "Lq = 1": problem.q_len == 1,
        "explicit scale": problem.scale is not None,
    }
    return frozenset(
        [*(f"{axis}={value}" for axis, value in named.items()), *(name for name, on in flags.items() if on)]
    )
