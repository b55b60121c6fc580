"""Enumerates the possible pairs and triples of factor levels, and finds rows that cover them."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.operands import noise

Level = tuple[str, str]  # A level is a factor and one of its values.
Row = dict[str, str]
Flags = NDArray[np.bool_]

ABSENT = "-"  # A factor that does not apply, such as the shape of no mask, has this value. It needs no covering.
_CHANCES = 2**20
_IMPOSSIBLE = 2**20  # This is the cost of a level that cannot be chosen.


class Space:
    def __init__(
        self,
        factors: Mapping[str, Sequence[str]],
        conflicts: Iterable[tuple[Collection[Level], Collection[Level]]],
        interacting: Sequence[Collection[str]],
        blunt: Collection[Level] = (),
    ) -> None:
        """No row has a level from both sides of a conflict. A triple spans three of the `interacting` groups.

        A `blunt` level can hide the faults of the others in its row, so that row covers only tuples that include it.
        """
        self.levels = [(factor, value) for factor, values in factors.items() for value in values]
        self._index = {level: position for position, level in enumerate(self.levels)}
        sizes = [len(values) for values in factors.values()]
        self._factor = np.repeat(np.arange(len(sizes)), sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._bit = np.array([1 << place for size in sizes for place in range(size)], dtype=np.uint64)
        self._real = np.array([value != ABSENT for _, value in self.levels])
        self._blunt = np.array([level in blunt for level in self.levels])
        groups = {factor: group for group, members in enumerate(interacting) for factor in members}
        self._group = np.array([groups.get(factor, -1) for factor, _ in self.levels])

        fits = (self._factor[:, None] != self._factor) | np.eye(len(self.levels), dtype=np.bool_)
        for sides in conflicts:
            fits[np.ix_(*map(self._known, sides))] = False
        fits &= fits.T
        # Two levels also conflict when no level of some third factor goes with both.
        while ((closed := fits & self._completable(fits)) != fits).any():
            fits = closed
        self._fits = fits

    def _known(self, levels: Iterable[Level]) -> NDArray[np.intp]:
        return np.array([self._index[level] for level in levels if level in self._index], dtype=np.intp)

    def _completable(self, fits: Flags) -> Flags:
        """Returns, for each pair of rows of `fits`, whether every factor has a level that fits both."""
        bits = np.add.reduceat(fits * self._bit, self._starts, axis=1)
        return np.asarray((bits[:, None] & bits).all(-1))

    @cached_property
    def _pairs(self) -> Flags:
        return np.asarray(self._fits & (self._factor[:, None] != self._factor) & self._real[:, None] & self._real)

    @cached_property
    def _triples(self) -> Flags:
        spans = self._pairs & (self._group[:, None] != self._group) & (self._group[:, None] >= 0) & (self._group >= 0)
        triples = spans[:, :, None] & spans[:, None, :] & spans
        for level in np.flatnonzero(spans.any(1)):
            others = np.flatnonzero(spans[level])
            triples[level][np.ix_(others, others)] &= self._completable(self._fits[others] & self._fits[level])
        return np.asarray(triples)

    def uncovered(self, rows: Iterable[Row], strength: int) -> Flags:
        """Returns a boolean array that marks each pair or triple that the rows do not cover, in every order."""
        missing = (self._pairs if strength == 2 else self._triples).copy()
        for row in {tuple(row.items()) for row in rows}:
            self._strike(missing, self._known(row))
        return missing

    def _strike(self, missing: Flags, row: NDArray[np.intp]) -> None:
        blunt = row[self._blunt[row]]
        row = row[self._group[row] >= 0] if missing.ndim == 3 else row
        for dim in range(missing.ndim if len(blunt) else 1):
            sides = (blunt if len(blunt) and each == dim else row for each in range(missing.ndim))
            missing[tuple(side.reshape(-1, *[1] * at) for at, side in enumerate(sides))] = False

    def count(self, flags: Flags) -> int:
        return int(np.count_nonzero(flags)) // math.factorial(flags.ndim)

    def tuples(self, flags: Flags) -> list[tuple[Level, ...]]:
        return [tuple(self.levels[position] for position in each) for each in _ascending(flags).tolist()]

    def admits(self, row: Row) -> bool:
        return len(row) == len(self._starts) and self.allows(row.items())

    def allows(self, levels: Iterable[Level]) -> bool:
        """Returns whether these levels are all in the space, and go together."""
        known = self._known(given := list(levels))
        return len(known) == len(given) and bool(self._fits[np.ix_(known, known)].all())

    def cover(
        self,
        earlier: Iterable[Row],
        strength: int,
        cost: Callable[[Level], int],
        budget: int,
        is_filler: Callable[[Level], bool],
    ) -> Iterator[Row]:
        """Yields rows that cover what `earlier` does not. Integer arithmetic keeps them the same on every machine.

        Each starts from one uncovered tuple and grows by the level that covers most, within a `budget` for the sum
        of its costs. Where no level covers anything, a filler is taken.
        """
        missing = self.uncovered(filter(self.admits, earlier), strength)
        costs = np.array([cost(level) for level in self.levels])
        fillers = np.array([is_filler(level) for level in self.levels])
        seeds, count = _ascending(missing), itertools.count()
        for seed in seeds[np.argsort(_chance("seeds", 0, len(seeds)), kind="stable")].tolist():
            if missing[tuple(seed)]:
                preference = fillers * _CHANCES + _chance("taste", next(count), len(self.levels))
                chosen = self._grow(seed, missing, preference, costs, budget)
                self._strike(missing, np.array(chosen))
                yield dict(self.levels[position] for position in sorted(chosen))

    def _grow(
        self, seed: list[int], missing: Flags, preference: NDArray[np.int64], costs: NDArray[np.int64], budget: int
    ) -> list[int]:
        chosen: list[int] = []
        blunt = [level for level in seed if self._blunt[level]]
        possible, open_, score = ~self._blunt, np.ones_like(self._real), preference.copy()
        possible[seed] = True
        while len(chosen) < len(self._starts):
            if len(chosen) < len(seed):
                level = seed[len(chosen)]
            else:
                cheapest = self._cheapest(possible, costs)
                limit = max(budget, cheapest.sum())
                affordable = costs - cheapest[self._factor] <= limit - cheapest.sum()
                level = int(np.argmax(np.where(possible & open_ & affordable, score, -1)))
                if limit >= _IMPOSSIBLE:
                    raise AssertionError(f"no row holds {[self.levels[each] for each in chosen]}")
                if self._cheapest(possible & self._fits[level], costs).sum() > limit:
                    possible[level] = False  # It leaves another factor no level within the budget.
                    continue
            counts = not blunt or level in blunt
            if missing.ndim == 2:
                score += 2 * _CHANCES * counts * missing[level]
            else:
                score += 2 * _CHANCES * missing[level, [each for each in chosen if counts or each in blunt]].sum(0)
            possible &= self._fits[level]
            open_ &= self._factor != self._factor[level]
            chosen.append(level)
        return chosen

    def _cheapest(self, possible: Flags, costs: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(np.minimum.reduceat(np.where(possible, costs, _IMPOSSIBLE), self._starts))


def _chance(stream: str, seed: int, count: int) -> NDArray[np.int64]:
    return (noise.bits_at(stream, seed, np.arange(count)) % np.uint64(_CHANCES)).astype(np.int64)


def _ascending(flags: Flags) -> NDArray[np.intp]:
    positions = np.argwhere(flags)
    return np.asarray(positions[(np.diff(positions) > 0).all(1)])
