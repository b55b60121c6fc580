"""Makes random choices that are the same on every Python version."""

import random
from collections.abc import Sequence
from typing import TypeVar

Choice = TypeVar("Choice")


class Dice:
    """A seeded generator that uses only random(), the one method whose stream Python promises to keep."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self._random() * len(choices))]

    def length(self, longest_power: int) -> int:
        """Returns a length up to 2^longest_power + 1, roughly log-uniform, and often at a tile's edge."""
        edge: int = 2 ** self.pick(range(1, longest_power + 1))
        return edge + self.pick((-1, 0, 1)) if self.chance(0.4) else self.pick(range(edge // 2, edge + 1))
