"""Orders cases so that each adds the most pairs of levels for its cost. A run that stops early then misses least."""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.axes import AXES, DEFAULTS, SIZES
from sdpa_cases.case import Case
from sdpa_cases.coverage.aims import AIMS, BLUNT, FACTORS, space
from sdpa_cases.coverage.factors import row_of
from sdpa_cases.coverage.space import ABSENT, Level, Row
from sdpa_cases.kinds.dense import DenseProblem

# These axes have no factor of their own. The others that are left out only choose values or restate a layout.
_FURTHER_AXES = (*(name for name, row in AXES.items() if row.is_feature), "model", "huge", "fenced", "replays")
_PATH_FACTORS = ("dtype", "head_dim", "mask", "grads", "values")
_ROUNDS = 6  # Each round covers the pairs afresh, with the cases that are left. After these, order matters little.


class Pairs:
    """The pairs of levels that each case gives to each backend that is likely to take it."""

    def __init__(self, backends: Mapping[Case, Collection[str]]) -> None:
        levels: dict[Level, int] = {}
        names = {name: at for at, name in enumerate(sorted({name for each in backends.values() for name in each}))}
        codes = {}
        for case, offered in backends.items():
            row = row_of(case)
            own = _levels(case, row)
            pairs = _pair_numbers(own, [levels.setdefault(level, len(levels)) for level in own])
            takers = np.array([names[name] for name in offered if _may_take(name, case, row)], dtype=np.int64)
            codes[case] = (pairs[:, None] * len(names) + takers).ravel()
        self._names = names
        self._of, self._size = codes, math.comb(len(levels), 2) * len(names)

    def count(self, cases: Iterable[Case]) -> int:
        covered = np.zeros(self._size, dtype=np.bool_)
        for case in cases:
            covered[self._of[case]] = True
        return int(np.count_nonzero(covered))

    def count_for(self, checks: Iterable[tuple[Case, str]]) -> int:
        """Counts the pairs of each case for the one backend that comes with it."""
        covered = np.zeros(self._size, dtype=np.bool_)
        for case, backend in checks:
            codes = self._of[case]
            covered[codes[codes % len(self._names) == self._names[backend]]] = True
        return int(np.count_nonzero(covered))

    def most_first(self, checks: Mapping[Case, int], first: Collection[Case] = ()) -> list[Case]:
        """Returns the cases in order, given the number of checks of each. Those in `first` lead."""
        left = {case: _cost(case, count) for case, count in checks.items()}
        order: list[Case] = []
        for turn in range(_ROUNDS):
            missing = np.ones(self._size, dtype=np.bool_)
            if not turn:
                leading = {case: left.pop(case) for case in list(left) if case in first}
                order += dict.fromkeys([*self._greedily(leading, missing), *leading])
            for case in list(self._greedily(left, missing)):
                order.append(case)
                del left[case]
        return [*order, *left]

    def _greedily(self, costs: Mapping[Case, float], missing: NDArray[np.bool_]) -> Iterator[Case]:
        """Yields cases while one adds a pair. A case's gain only falls, so only the best one needs counting again."""
        heap = [(-math.inf, at, case, self._of[case], cost) for at, (case, cost) in enumerate(costs.items())]
        while heap:
            _, at, case, pairs, cost = heapq.heappop(heap)
            if gain := np.count_nonzero(missing[pairs]) / cost:
                if heap and (-gain, at) > heap[0][:2]:
                    heapq.heappush(heap, (-gain, at, case, pairs, cost))
                else:
                    missing[pairs] = False
                    yield case


def _levels(case: Case, row: Row) -> list[Level]:
    problem = case.problem
    levels = [level for level in row.items() if level[1] != ABSENT]
    levels += [(name, _class(value)) for name in _FURTHER_AXES if (value := getattr(problem, name)) != DEFAULTS[name]]
    levels += [(f"size of {name}", _class(getattr(problem, name))) for name in ("q_len", "kv_len")]
    levels += [("after", "another call")] * bool(case.after)
    levels += [("no call", problem.invalid)] * (problem.invalid != "none")
    return levels + [("no call", name) for name in SIZES if problem.is_empty and not getattr(problem, name)]


def _is_listed(level: Level) -> bool:
    return level[1] in FACTORS.get(level[0], ())


def _class(value: object) -> str:
    """Sorts numbers into classes by powers of 4."""
    return str(value.bit_length() // 2 if type(value) is int else value)


def _pair_numbers(levels: Sequence[Level], numbers: Sequence[int]) -> NDArray[np.int64]:
    """Numbers the pairs that count. As in a `Space`, a row with a blunt level covers only that level's pairs.

    A level that no covering array has, such as a feature, pairs only with its like and with what chooses a code path.
    """
    listed = np.array([_is_listed(level) for level in levels])
    steering = ~listed | [factor in _PATH_FACTORS for factor, _ in levels]
    blunt = np.array([level in BLUNT or level[0] == "no call" for level in levels])
    high, low = np.meshgrid(numbers, numbers)
    counts = (high > low) & (listed[:, None] & listed | steering[:, None] & steering)
    return np.asarray((high * (high - 1) // 2 + low)[counts & (blunt[:, None] | blunt) if blunt.any() else counts])


def _may_take(backend: str, case: Case, row: Row) -> bool:
    """Returns False only if the backend is one of torch's kernels, and its source says that it declines the row."""
    if backend not in AIMS or type(case.problem) is not DenseProblem:
        return True
    return space(backend, misaligned=True).allows(filter(_is_listed, row.items()))


def _cost(case: Case, checks: int) -> float:
    """Estimates a case's milliseconds. The terms are a fit to `pr` on a CPU, and only their proportions matter."""
    problem = case.problem
    scores, features = math.prod(problem.score_shape), problem.head_dim + problem.v_dim
    elements = problem.batch * problem.heads * (problem.q_len + problem.kv_len) * features
    reference = (scores * features / 2e6 + elements / 25e3) * (3 if problem.grads else 1)
    kept_weights = scores / 1e3 if problem.dropout else 0
    return reference + kept_weights + checks * ((3.4 if problem.grads else 2) + scores * (features + 128) / 5e6)
