"""Groups results that fail in the same way, and titles each group with what sets its cases apart from passing ones."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import NamedTuple

from sdpa_harness.report.wording import RANK_OF_CLAUSE, SIZE_CLAUSES, clauses_of
from sdpa_harness.results.failures import failure_of, main_finding
from sdpa_harness.results.records import GRADIENTS, Result, case_of

_MAX_CLAUSES, _MAX_BACKENDS = 4, 4
_MIN_MEMBERS = 3  # Among so many clauses, any two cases share a rare one.
_MAX_PASSING = 2000  # A group is compared with a sample of about this many passing checks.
# A condition that holds for this share of a group is named, if it leaves this many times fewer passing checks.
_MOST, _SHARPER = 0.75, 4
_MAX_P_VALUE = 0.003  # A title has a clause only if its group is less likely than this to share it by chance.


class Group(NamedTuple):
    backends: Sequence[str]
    guard: str | None
    when: str  # This is the condition as it ends a title, or empty.
    example: Result  # This is the group's smallest case.
    members: Sequence[Result]

    def title(self, what: str) -> str:
        *others, last = dict.fromkeys(self.backends)
        if len(others) > _MAX_BACKENDS:
            others, last = others[:_MAX_BACKENDS], f"{len(others) + 1 - _MAX_BACKENDS} more"
        who = f"{', '.join(others)} and {last}" if others else last
        return f"{who}{f' with {self.guard}' if self.guard else ''}: {what}{self.when}"


def group_results(
    results: Iterable[Result], all_results: Sequence[Result], identity: Callable[[Result], Hashable] = failure_of
) -> list[Group]:
    """Returns a group for each backend, guard (workaround) and kind of failure. Titles contrast it with `all_results`.

    A guarded result joins the same unguarded failure, and a result of `default` joins the kernel that it reached.
    """
    causes = {result.key: (result, (result.known or identity(result), _model_of(result))) for result in results}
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
        backends = list(dict.fromkeys([backend, *(result.backend for result in group)]))
        when, own = _condition(own, passing[backend, guard])
        groups.append(Group(backends, guard, when, min(own, key=size), group))
    return sorted(groups, key=lambda group: (-len(group.members), group.title("")))


def _model_of(result: Result) -> str:
    """A user's model has groups of its own. In another group, it would leave the cases with nothing in common."""
    return case_of(result.case).problem.function


def size(result: Result) -> tuple[int, int, str]:
    """Returns a sort key that puts fewer axes before smaller tensors, as each axis is one more thing to rule out."""
    problem = case_of(result.case).problem
    return (result.case.count("-"), math.prod(problem.score_shape) * problem.head_dim, result.case)


def short_reason(result: Result) -> str:
    """Returns why a check was not executed, without the sizes that torch's reasons go on to quote."""
    return re.split(r"[.,] (?:Got|but got)|\. ", result.reason or "")[0][:150]


def _condition(group: list[Result], passing: Sequence[str]) -> tuple[str, list[Result]]:
    """Returns what sets the group apart from the passing cases, and the members of which that is true."""
    if model := _model_of(group[0]):
        return f" in the model {model}", group
    if len(group) < _MIN_MEMBERS:
        return "", group
    if all(result.findings and main_finding(result).tensor in GRADIENTS for result in group):
        passing = [case for case in passing if case_of(case).problem.grads]  # The others could not have failed.
    others = list(map(clauses_of, passing[:: 1 + len(passing) // _MAX_PASSING]))
    clauses, left = _distinguishing_clauses(group, others)
    # A second fault with the same symptom adds a few members, which would hide the condition of all the rest.
    counts = Counter(clause for result in group for clause in clauses_of(result.case))
    if left and (common := {clause for clause, count in counts.items() if _MOST * len(group) <= count < len(group)}):
        rarest = _rarest(common, others)[0]
        most = [result for result in group if rarest in clauses_of(result.case)]
        their_clauses, their_left = _distinguishing_clauses(most, others)
        if their_clauses and _SHARPER * (their_left + 1) <= left:
            return f", mostly when {' and '.join(their_clauses)}", most
    return f" when {' and '.join(clauses)}" if clauses else "", group


def _rarest(clauses: Set[str], cases: Iterable[frozenset[str]]) -> tuple[str, int]:
    counts = Counter(clause for each in cases for clause in each & clauses)
    best = min(clauses, key=lambda clause: (counts[clause], RANK_OF_CLAUSE.get(clause, math.inf), clause))
    return best, counts[best]


def _distinguishing_clauses(group: Sequence[Result], left: list[frozenset[str]]) -> tuple[list[str], int]:
    """Greedily chooses clauses that are true of the whole group. Also counts the passing cases that meet them."""
    shared, chosen = frozenset.intersection(*(clauses_of(result.case) for result in group)), list[str]()
    if all(any(each.tensor == "out" for each in result.findings) for result in group):  # grad_out cannot affect out.
        shared = frozenset(clause for clause in shared if not clause.startswith("grad_out"))
    while shared and len(chosen) < _MAX_CLAUSES:
        best, count = _rarest(shared, left)
        # Many cases of a suite have the same sizes, so they are no independent evidence on a size.
        sizes = {(problem.score_shape, problem.head_dim) for problem in (case_of(each.case).problem for each in group)}
        if ((count + 1) / (len(left) + 1)) ** len(sizes if best in SIZE_CLAUSES else group) > _MAX_P_VALUE:
            break
        chosen.append(best)
        left = [clauses for clauses in left if best in clauses]
    return chosen, len(left)
