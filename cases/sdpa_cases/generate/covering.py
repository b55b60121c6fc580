"""Builds covering arrays: few rows, in which every possible pair or triple of the values of some factors occurs.

A factor is a parameter with a few named values, and a row has one value for each factor. Nothing here is particular
to attention. The module `factors` defines the factors.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import noise

FactorValue = tuple[str, str]  # A factor's name, and one of its values.
Row = dict[str, str]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]

ABSENT = "-"  # A factor that does not apply, such as the shape of no mask, has this value, which is not covered.
_TIE_BREAKS = 2**20  # The random numbers that break ties lie below this.
_IMPOSSIBLE = 2**20  # This is the cost of a value that cannot be chosen.


class Space:
    """All valid rows of some factors. Its arrays have one index for each entry of `values`."""

    def __init__(
        self,
        factors: Mapping[str, Sequence[str]],
        conflicts: Iterable[tuple[Collection[FactorValue], Collection[FactorValue]]],
        interacting: Sequence[Collection[str]],
        hiding: Collection[FactorValue] = (),
        avoided: Collection[FactorValue] = (),
        cost: Callable[[FactorValue], int] = lambda value: 0,
    ) -> None:
        """No row has a value from both sides of a conflict. A triple spans three of the `interacting` groups.

        A `hiding` value can hide faults of the other values, so a row with one covers only the tuples that include it.
        """
        self.values = [(factor, value) for factor, values in factors.items() for value in values]
        self._index = {value: index for index, value in enumerate(self.values)}
        sizes = [len(values) for values in factors.values()]
        self._factor = np.repeat(np.arange(len(sizes)), sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._bit = np.array([1 << place for size in sizes for place in range(size)], dtype=np.uint64)
        self._present = np.array([value != ABSENT for _, value in self.values])
        self._hiding = np.array([value in hiding for value in self.values])
        self._preferred = np.array([value not in avoided for value in self.values])
        self._costs = np.array([cost(value) for value in self.values])
        groups = {factor: group for group, members in enumerate(interacting) for factor in members}
        self._group = np.array([groups.get(factor, -1) for factor, _ in self.values])

        fits = (self._factor[:, None] != self._factor) | np.eye(len(self.values), dtype=np.bool_)
        for sides in conflicts:
            fits[np.ix_(*map(self._indices, sides))] = False
        fits &= fits.T
        # Two values also conflict when no value of some third factor goes with both.
        while (impossible := fits & ~self._completable(fits)).any():
            fits &= ~impossible
        self._fits = fits
        self._pairs: Flags = fits & (self._factor[:, None] != self._factor) & self._present[:, None] & self._present

    def _indices(self, values: Iterable[FactorValue]) -> NDArray[np.intp]:
        return np.array([self._index[value] for value in values if value in self._index], dtype=np.intp)

    def _completable(self, fits: Flags) -> Flags:
        """Returns, for each pair of rows of `fits`, whether every factor has a value that fits both."""
        bits = np.add.reduceat(fits * self._bit, self._starts, axis=1)
        return np.asarray((bits[:, None] & bits).all(-1))

    @cached_property
    def _triples(self) -> Flags:
        spans = self._pairs & (self._group[:, None] != self._group) & (self._group[:, None] >= 0) & (self._group >= 0)
        triples = spans[:, :, None] & spans[:, None, :] & spans
        for value in np.flatnonzero(spans.any(1)):
            others = np.flatnonzero(spans[value])
            triples[value][np.ix_(others, others)] &= self._completable(self._fits[others] & self._fits[value])
        return np.asarray(triples)

    def uncovered(self, rows: Iterable[Row], strength: int) -> Flags:
        """Returns an array that marks each pair (strength 2) or triple (3) that the rows lack, in every order."""
        missing = (self._pairs if strength == 2 else self._triples).copy()
        for row in {tuple(row.items()) for row in rows}:
            self._mark_covered(missing, self._indices(row))
        return missing

    def _mark_covered(self, missing: Flags, row: NDArray[np.intp]) -> None:
        hiding = row[self._hiding[row]]
        if missing.ndim == 3:
            row = row[self._group[row] >= 0]
        # These index every pair or triple of the row. `np.ix_` would do the same, but is slower than all the rest.
        all_tuples = [row.reshape(-1, *[1] * dim) for dim in range(missing.ndim)]
        if not len(hiding):
            missing[tuple(all_tuples)] = False
            return
        for dim in range(missing.ndim):
            missing[(*all_tuples[:dim], hiding.reshape(-1, *[1] * dim), *all_tuples[dim + 1 :])] = False

    def count(self, flags: Flags) -> int:
        return int(np.count_nonzero(flags)) // math.factorial(flags.ndim)

    def tuples(self, flags: Flags) -> list[tuple[FactorValue, ...]]:
        return [tuple(self.values[index] for index in each) for each in _ascending_tuples(flags).tolist()]

    def admits(self, row: Row) -> bool:
        return len(row) == len(self._starts) and self.allows(list(row.items()))

    def allows(self, values: Sequence[FactorValue]) -> bool:
        """Returns whether these values are all in the space, and go together."""
        known = self._indices(values)
        return len(known) == len(values) and bool(self._fits[known[:, None], known].all())

    def cover(
        self, earlier: Iterable[Row], strength: int, max_cost: int = 0, *, partial: bool = False, share: float = 1
    ) -> Iterator[Row]:
        """Yields rows that cover what `earlier` does not. Integer arithmetic keeps them the same on every machine.

        Each row starts from one uncovered tuple and grows by the value that covers most, while its costs add up to no
        more than `max_cost`. Where no value covers anything, a value that is not `avoided` is chosen.
        With `partial`, an earlier row counts even if some of its values lie outside the space. The rows end once they
        cover this `share` of all tuples.
        """
        missing = self.uncovered(earlier if partial else filter(self.admits, earlier), strength)
        may_lack = (1 - share) * self.count(self.uncovered([], strength))
        starts, count = _ascending_tuples(missing), itertools.count()
        # The names of the two random streams are part of their seeds, so other names would give other arrays.
        for start in starts[np.argsort(_tie_breaks("seeds", 0, len(starts)), kind="stable")].tolist():
            if missing[tuple(start)]:
                if may_lack and self.count(missing) <= may_lack:
                    return
                score = self._preferred * _TIE_BREAKS + _tie_breaks("taste", next(count), len(self.values))
                chosen = self._grow_row(start, missing, score, max_cost)
                self._mark_covered(missing, np.array(chosen))
                yield dict(self.values[index] for index in sorted(chosen))

    def _grow_row(self, start: list[int], missing: Flags, score: Integers, max_cost: int) -> list[int]:
        chosen: list[int] = []
        hiding = [value for value in start if self._hiding[value]]
        possible, undecided = ~self._hiding, np.ones_like(self._present)
        possible[start] = True
        while len(chosen) < len(self._starts):
            if len(chosen) < len(start):
                value = start[len(chosen)]
            else:
                cheapest = self._least_costs(possible)
                limit = max(max_cost, cheapest.sum())
                affordable = self._costs - cheapest[self._factor] <= limit - cheapest.sum()
                value = int(np.argmax(np.where(possible & undecided & affordable, score, -1)))
                if limit >= _IMPOSSIBLE:
                    raise AssertionError(f"no row holds {[self.values[each] for each in chosen]}")
                if self._least_costs(possible & self._fits[value]).sum() > limit:
                    possible[value] = False  # This value would leave another factor no value within the limit.
                    continue
            is_counted = not hiding or value in hiding
            if missing.ndim == 2:
                score += 2 * _TIE_BREAKS * is_counted * missing[value]
            else:
                partners = [each for each in chosen if is_counted or each in hiding]
                score += 2 * _TIE_BREAKS * missing[value, partners].sum(0)
            possible &= self._fits[value]
            undecided &= self._factor != self._factor[value]
            chosen.append(value)
        return chosen

    def _least_costs(self, possible: Flags) -> Integers:
        return np.asarray(np.minimum.reduceat(np.where(possible, self._costs, _IMPOSSIBLE), self._starts))


def _tie_breaks(stream: str, seed: int, count: int) -> Integers:
    return (noise.bits_at(stream, seed, np.arange(count)) % np.uint64(_TIE_BREAKS)).astype(np.int64)


def _ascending_tuples(flags: Flags) -> NDArray[np.intp]:
    indices = np.argwhere(flags)
    return np.asarray(indices[(np.diff(indices) > 0).all(1)])
