"""Groups results that fail in the same way, and titles each group with what sets its cases apart from passing ones."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from sdpa_cases.axes import DEFAULTS, SIZES
from sdpa_cases.selection import parse_condition
from sdpa_harness.results.failures import failure_of
from sdpa_harness.results.records import Result, case_of

_MAX_LABELS = 4
_MAX_PASSING = 2000  # A group is compared with a sample of about this many passing checks.
_MAX_P_VALUE = 0.003  # A title has a label only if its group is less likely than this to share that label by chance.
# A title may name the dtype, any other axis that is set and not listed here, and these conditions.
_UNNAMED_AXES = frozenset([*SIZES, "dtype", "causal", "grads", "seed", "after", "pattern", "data", "requests"])
_FACTS = (
    *("is_causal", "replay", "backward", "has_mask", "bool_mask", "mask_query_dim_1", "mask_key_dim_1", "gqa"),
    *("kv_strides_differ", "v_dim_differs", "fewer_queries_than_keys", "more_queries_than_keys", "empty_rows"),
    *("rows_overlap", "explicit_scale"),
)
_RANGES = ("q_len=1", "kv_len=..15", "kv_len=129..", "kv_len=513..", "dtype=fp16,bf16")
_WHERE = (*(f"{fact}=true" for fact in _FACTS), *_RANGES)
_CONDITIONS = {re.sub("^an? ", "", each.phrase): each for each in map(parse_condition, _WHERE)}


class Group(NamedTuple):
    title: str
    example: Result  # This is the group's smallest case.
    members: Sequence[Result]


def group_results(
    results: Iterable[Result], all_results: Sequence[Result], identity: Callable[[Result], Hashable] = failure_of
) -> list[Group]:
    """Returns a group for each backend, guard (workaround) and kind of failure. Titles contrast it with `all_results`.

    A guarded result joins the same unguarded failure, and a result of `default` joins the kernel that it reached.
    """
    causes = {result.key: (result, result.known or identity(result)) for result in results}
    present = {(key.backend, key.guard, cause) for key, (_, cause) in causes.items()}
    members: dict[tuple[str, str | None, Hashable], list[Result]] = {}
    first_backend: dict[Hashable, str] = {}
    for result, cause in causes.values():
        kernel = result.kernel if result.backend == "default" and result.kernel else result.backend
        if result.known:  # A known issue is one fault on every backend.
            kernel = first_backend.setdefault(cause, result.backend)
        keys = ((backend, guard, cause) for guard in (None, result.guard) for backend in (kernel, result.backend))
        members.setdefault(next(key for key in keys if key in present), []).append(result)
    passing: dict[tuple[str, str | None], list[str]] = {(backend, guard): [] for backend, guard, _ in members}
    for other in all_results:
        cases = passing.get((other.backend, other.guard))
        if cases is not None and other.status == "pass" and (other.case, other.backend, other.guard) not in causes:
            cases.append(other.case)
    groups = []
    for (backend, guard, _), group in members.items():
        own = [result for result in group if (result.backend, result.guard) == (backend, guard)] or group
        names = " and ".join(dict.fromkeys([backend, *(result.backend for result in group)]))
        title = [f"{names} with {guard}" if guard else names, *_distinguishing_labels(own, passing[backend, guard])]
        groups.append(Group(", ".join(title), min(own, key=size), group))
    return sorted(groups, key=lambda group: (-len(group.members), group.title))


def size(result: Result) -> tuple[int, int, str]:
    """Returns a sort key that puts fewer axes before smaller tensors, as each axis is one more thing to rule out."""
    problem = case_of(result.case).problem
    return (result.case.count("-"), math.prod(problem.score_shape) * problem.head_dim, result.case)


def short_reason(result: Result) -> str:
    """Returns why a check was not executed, without the sizes that torch's reasons go on to quote."""
    return re.split(r"[.,] (?:Got|but got)|\. ", result.reason or "")[0][:150]


def _distinguishing_labels(group: Sequence[Result], passing: Sequence[str]) -> list[str]:
    """Returns a few labels that the whole group has, chosen greedily to rule out the most passing checks."""
    shared = frozenset.intersection(*(_labels(result.case) for result in group))
    if all(any(each.tensor == "out" for each in result.findings) for result in group):  # grad_out cannot affect out.
        shared = frozenset(label for label in shared if not label.startswith("grad_out"))
    left, chosen = list(map(_labels, passing[:: 1 + len(passing) // _MAX_PASSING])), list[str]()
    while shared and len(chosen) < _MAX_LABELS:
        counts = Counter(label for labels in left for label in labels & shared)
        # In a tie, a single dtype such as fp16 wins over the label for both fp16 and bf16.
        best = min(shared, key=lambda label: (counts[label], label.startswith("dtype"), label))
        if ((counts[best] + 1) / (len(left) + 1)) ** len(group) > _MAX_P_VALUE:
            break
        chosen.append(best)
        left = [labels for labels in left if best in labels]
    return chosen


@functools.lru_cache(maxsize=2**15)
def _labels(case_id: str) -> frozenset[str]:
    """Returns every label that a group's title could use for the case."""
    case = case_of(case_id)
    if case.problem.function:
        return frozenset([f"model={case.problem.function}"])
    axes = (
        f"{axis}={value}"
        for axis, value in case.axes().items()
        if axis not in _UNNAMED_AXES and value != DEFAULTS[axis] and not axis.endswith("_overlap")
    )
    return frozenset([case.problem.dtype, *axes, *(label for label, each in _CONDITIONS.items() if each.holds(case))])
