"""Orders cases by new coverage per unit of time, so that a run that stops early misses as little as possible.

Coverage is counted in pairs of factor values. A factor is a parameter of a case, such as dtype or the class of kv_len.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from sdpa_cases.axes import AXES, DEFAULTS, SIZES
from sdpa_cases.case import Case
from sdpa_cases.generate.covering import ABSENT, FactorValue, Flags, Integers, Row
from sdpa_cases.generate.factors import FACTORS, HIDING_VALUES, KERNELS, kernel_space, row_of

# These axes count although they have no factor. Other axes without one only choose values or restate a layout.
_EXTRA_AXES = (
    *(name for name, row in AXES.items() if row.is_feature),
    "model",
    "huge",
    "fenced",
    "replays",
    "same_bits",
)
_PATH_FACTORS = ("dtype", "head_dim", "mask", "grads", "values")  # These choose a kernel's code path.
MAX_CHEAP_TILES = 128
_ROUNDS = 6  # Each round covers all pairs again with the remaining cases. After six rounds, order matters little.


class Pairs:
    """Numbers the pairs of factor values that each case covers, on each backend that is likely to support it."""

    def __init__(self, backends: Mapping[Case, Collection[str]]) -> None:
        numbers: dict[FactorValue, int] = {}
        self._backends = {name: at for at, name in enumerate(sorted(set().union(*backends.values())))}
        self._pairs = {}
        for case, offered in backends.items():
            row = row_of(case)
            values = _factor_values(case, row)
            pairs = _pair_numbers(values, [numbers.setdefault(value, len(numbers)) for value in values])
            supporting = [self._backends[name] for name in offered if _may_support(name, case, row)]
            self._pairs[case] = (pairs[:, None] * len(self._backends) + np.array(supporting, dtype=np.int64)).ravel()
        self._size = math.comb(len(numbers), 2) * len(self._backends)

    def count(self, cases: Iterable[Case]) -> int:
        return self.count_for((case, None) for case in cases)

    def count_for(self, checks: Iterable[tuple[Case, str | None]]) -> int:
        """Counts the distinct pairs that these (case, backend) checks cover. A backend of None stands for all."""
        covered = np.zeros(self._size, dtype=np.bool_)
        for case, backend in checks:
            pairs = self._pairs[case]
            covered[pairs[pairs % len(self._backends) == self._backends[backend]] if backend else pairs] = True
        return int(np.count_nonzero(covered))

    def order_by_coverage(
        self, checks: Mapping[Case, int], first: Collection[Case] = (), *, cheap_first: bool = False
    ) -> list[Case]:
        """Returns the cases in order, given the number of checks of each. The cases in `first` come first.

        With `cheap_first`, long cases come last even so. That suits a slow kernel, such as an interpreted one.
        """
        if cheap_first:
            cheap = {case: count for case, count in checks.items() if tiles(case) <= MAX_CHEAP_TILES}
            long = sorted((case for case in checks if case not in cheap), key=tiles)
            return [*self.order_by_coverage(cheap, first), *long]
        remaining = {case: _cost(case, count) for case, count in checks.items()}
        leading = {case: remaining.pop(case) for case in list(remaining) if case in first}
        missing = np.ones(self._size, dtype=np.bool_)
        order = list(dict.fromkeys([*self._best_cases(leading, missing), *leading]))
        for _ in range(_ROUNDS):
            for case in list(self._best_cases(remaining, missing)):
                order.append(case)
                del remaining[case]
            missing[:] = True
        return [*order, *remaining]

    def _best_cases(self, costs: Mapping[Case, float], missing: Flags) -> Iterator[Case]:
        """Yields cases while any adds a pair. A case's gain only falls, so only the best case is counted again."""
        heap = [(-math.inf, at, case, self._pairs[case], cost) for at, (case, cost) in enumerate(costs.items())]
        while heap:
            _, at, case, pairs, cost = heapq.heappop(heap)
            if gain := np.count_nonzero(missing[pairs]) / cost:
                if heap and (-gain, at) > heap[0][:2]:
                    heapq.heappush(heap, (-gain, at, case, pairs, cost))
                else:
                    missing[pairs] = False
                    yield case


def _factor_values(case: Case, row: Row) -> list[FactorValue]:
    problem = case.problem
    values = [(factor, value) for factor, value in row.items() if value != ABSENT]
    values += [(name, _size_class(case.axis(name))) for name in _EXTRA_AXES if case.axis(name) != DEFAULTS[name]]
    values += [(f"size of {name}", _size_class(case.axis(name))) for name in ("q_len", "kv_len")]
    if case.after:
        values.append(("after", "another call"))
    if problem.invalid != "none":
        values.append(("no call", problem.invalid))
    return values + [("no call", name) for name in SIZES if problem.is_empty and not case.axis(name)]


def _is_in_factors(value: FactorValue) -> bool:
    return value[1] in FACTORS.get(value[0], ())


def _size_class(value: object) -> str:
    """Sorts numbers into classes by powers of 4."""
    return str(value.bit_length() // 2 if type(value) is int else value)


def _pair_numbers(values: Sequence[FactorValue], numbers: Sequence[int]) -> Integers:
    """Numbers the pairs that count. A row with a value that hides faults covers only the pairs with that value.

    A value that no covering array has, such as a feature, pairs only with other such values and _PATH_FACTORS.
    """
    listed = np.array([_is_in_factors(value) for value in values])
    chooses_path = ~listed | [factor in _PATH_FACTORS for factor, _ in values]
    hiding = np.array([value in HIDING_VALUES or value[0] == "no call" for value in values])
    high, low = np.meshgrid(numbers, numbers)
    counts = (high > low) & (listed[:, None] & listed | chooses_path[:, None] & chooses_path)
    if hiding.any():
        counts &= hiding[:, None] | hiding
    return np.asarray((high * (high - 1) // 2 + low)[counts])


def _may_support(backend: str, case: Case, row: Row) -> bool:
    """Returns False only if the backend is one of torch's kernels, and its source says that it declines the row."""
    if backend not in KERNELS or not case.problem.is_dense:
        return True
    return kernel_space(backend, misaligned=True).allows(list(filter(_is_in_factors, row.items())))


def tiles(case: Case) -> int:
    """Counts the tiles of 64 by 64 scores that a kernel walks. A backward walks them twice more."""
    problem = case.problem
    lengths = (each for step in problem.steps for each in zip(step.query_lengths, step.key_lengths, strict=True))
    per_head = sum(math.ceil(queries / 64) * math.ceil(keys / 64) for queries, keys in lengths)
    return per_head * problem.heads * (3 if problem.grads else 1)


def _cost(case: Case, checks: int) -> float:
    """Estimates a case's milliseconds. The terms fit the suite `pr` on a CPU. Only their proportions matter."""
    problem = case.problem
    scores, features = math.prod(problem.score_shape), problem.head_dim + problem.v_dim
    elements = problem.batch * problem.heads * (problem.q_len + problem.kv_len) * features
    reference = (scores * features / 2e6 + elements / 25e3) * (3 if problem.grads else 1)
    kept_weights = scores / 1e3 if problem.dropout else 0
    return reference + kept_weights + checks * ((3.4 if problem.grads else 2) + scores * (features + 128) / 5e6)
