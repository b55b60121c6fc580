"""Covering arrays for each kernel. A row that several kernels take counts for all of them."""

import functools
from dataclasses import dataclass

from sdpa_cases.case import Case
from sdpa_cases.coverage.aims import AIMS, space
from sdpa_cases.coverage.factors import case_of, cost, is_filler
from sdpa_cases.coverage.space import Row
from sdpa_cases.dice import Dice


@dataclass(frozen=True)
class Array:
    strength: int
    budget: int  # for the sum of a row's costs
    max_scores: int
    misaligned: bool = False
    beyond: "Array | None" = None  # what that one covers needs no row here

    def cases(self) -> list[Case]:
        dice = Dice(self.strength)
        return [case_of(row, dice, self.max_scores) for row in _rows(self)[len(_rows(self.beyond)) :]]


@functools.cache
def _rows(array: Array | None) -> list[Row]:
    if array is None:
        return []
    rows = list(_rows(array.beyond))
    for aim in AIMS:
        aimed = space(aim, misaligned=array.misaligned)
        rows += list(aimed.cover(rows, array.strength, cost, array.budget, is_filler))
    return rows


PAIRS = Array(strength=2, budget=6, max_scores=50_000)
TRIPLES = Array(strength=3, budget=5, max_scores=40_000, beyond=PAIRS)
MISALIGNED_PAIRS = Array(strength=2, budget=6, max_scores=50_000, misaligned=True, beyond=PAIRS)
