"""Groups results by what they share, so that two hundred failures read as one line."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from sdpa_cases.axes import DEFAULTS, SIZES
from sdpa_cases.traits import TRAITS
from sdpa_harness.results.failures import failure_of
from sdpa_harness.results.records import Result, case_of

MAX_TRAITS = 4
_MAX_LOOKALIKES = 2000
_CHANCE = 0.003  # A trait is named only if so many cases would hardly share it by chance, of some sixty traits.
_UNNAMED_AXES = frozenset([*SIZES, "dtype", "causal", "grads", "seed", "after", "pattern", "data", "requests"])


class Group(NamedTuple):
    title: str
    example: Result  # This is the group's smallest case.
    members: Sequence[Result]


def group_results(
    results: Iterable[Result], everything: Sequence[Result], identity: Callable[[Result], Hashable] = failure_of
) -> list[Group]:
    """Returns a group for each backend, guard and identity, largest first. `everything` shows what sets each apart.

    A guarded result joins a like unguarded group, and one of `default` joins that of the kernel that it reached.
    """
    labelled = {result.key: (result, result.known or identity(result)) for result in results}
    present = {(key.backend, key.guard, text) for key, (_, text) in labelled.items()}
    members: dict[tuple[str, str | None, Hashable], list[Result]] = {}
    first_backend: dict[Hashable, str] = {}  # A known issue is one fault on every backend.
    for result, text in labelled.values():
        kernel = result.kernel if result.backend == "default" and result.kernel else result.backend
        kernel = first_backend.setdefault(text, result.backend) if result.known else kernel
        likes = ((backend, guard, text) for guard in (None, result.guard) for backend in (kernel, result.backend))
        members.setdefault(next(like for like in likes if like in present), []).append(result)
    passing: dict[tuple[str, str | None], list[str]] = {(backend, guard): [] for backend, guard, _ in members}
    for other in everything:
        cases = passing.get((other.backend, other.guard))
        if cases is not None and other.status == "pass" and (other.case, other.backend, other.guard) not in labelled:
            cases.append(other.case)
    groups = []
    for (backend, guard, _), group in members.items():
        own = [result for result in group if (result.backend, result.guard) == (backend, guard)] or group
        who = " and ".join(dict.fromkeys([backend, *(result.backend for result in group)]))
        who += f" with {guard}" if guard else ""
        traits = _distinguishing_traits(own, passing[backend, guard])
        groups.append(Group(", ".join([who, *traits]), min(own, key=size), group))
    return sorted(groups, key=lambda group: (-len(group.members), group.title))


def size(result: Result) -> tuple[int, int, str]:
    """Returns a sort key that puts fewer axes before smaller tensors, as each axis is one more thing to rule out."""
    problem = case_of(result.case).problem
    return (result.case.count("-"), math.prod(problem.score_shape) * problem.head_dim, result.case)


def short_reason(result: Result) -> str:
    """Returns why a check was not executed, without the sizes that torch's reasons go on to quote."""
    return re.split(r"[.,] (?:Got|but got)|\. ", result.reason or "")[0][:150]


def _distinguishing_traits(group: Sequence[Result], passing: Sequence[str]) -> list[str]:
    """Returns a few traits that the whole group has, chosen greedily to rule out the most passing checks."""
    shared = frozenset.intersection(*(_traits(result.case) for result in group))
    if all(any(each.tensor == "out" for each in result.findings) for result in group):  # The backward comes too late.
        shared = frozenset(trait for trait in shared if not trait.startswith("grad_out"))
    left, chosen = list(map(_traits, passing[:: 1 + len(passing) // _MAX_LOOKALIKES])), list[str]()
    while shared and len(chosen) < MAX_TRAITS:
        counts = Counter(trait for traits in left for trait in traits & shared)
        best = min(shared, key=lambda trait: (counts[trait], trait == "half", trait))
        if ((counts[best] + 1) / (len(left) + 1)) ** len(group) > _CHANCE:
            break
        chosen.append(best)
        left = [traits for traits in left if best in traits]
    return chosen


@functools.lru_cache(maxsize=2**15)
def _traits(case_id: str) -> frozenset[str]:
    case = case_of(case_id)
    problem, placements = case.problem, case.placements()
    masked = problem.mask != "none"
    named: dict[str, Any] = {
        axis: value
        for axis, value in case.axes().items()
        if axis not in _UNNAMED_AXES and value != DEFAULTS[axis] and not axis.endswith("_overlap")
    }
    flags = {
        problem.dtype: True,
        "causal": problem.causal,
        "replay": problem.is_replay,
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
        "Lk < 16": problem.kv_len < 16,
        "Lk > 128": problem.kv_len > 128,
        "Lk > 512": problem.kv_len > 512,
        "half": problem.dtype in ("fp16", "bf16"),
        "a row with no key": TRAITS["empty_rows"](case),
        "rows overlap": TRAITS["rows_overlap"](case),
        "explicit scale": problem.scale is not None,
    }
    return frozenset(
        [*(f"{axis}={value}" for axis, value in named.items()), *(name for name, on in flags.items() if on)]
    )
