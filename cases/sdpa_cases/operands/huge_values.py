"""Generates the values of a huge problem. Each row is copied from a small table, chosen by a hash of its index.

So a tensor is filled on its device at the speed of a copy, and any few rows can be had without the rest.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from sdpa_cases.operands import noise
from sdpa_cases.operands.values import drawn
from sdpa_cases.problem import Problem, Shape

ELEMENTS_PER_PIECE = 2**24
_TABLE_ROWS = 4099
_MASK_TABLE_ROWS = 61
_MASK_TABLE_ITEMS = 4  # The padding patterns repeat after this many batch items.

Indices = NDArray[np.int64]


class RowTable:
    def __init__(self, problem: Problem, tensor: str, device: str | torch.device = "cpu") -> None:
        self._tensor, self._seed = tensor, problem.seed
        self._shape = (1, 1, *problem.shape(tensor))[-4:]
        small = replace(problem, batch=1, heads=1, kv_heads=1, huge=False, q_len=1, kv_len=1)
        if tensor == "mask":
            rows = min(_MASK_TABLE_ROWS, max(1, ELEMENTS_PER_PIECE // self._shape[3]))
            small = replace(small, batch=_MASK_TABLE_ITEMS, q_len=rows, kv_len=self._shape[3], mask_shape="bhqk")
        else:
            small = replace(small, q_len=_TABLE_ROWS, kv_len=_TABLE_ROWS)
        table = drawn(small, tensor)
        self._items, _, self._rows, _ = table.shape
        self._table = table.flatten(0, 2).to(device)

    def rows(self, item: Indices, head: Indices, row: Indices) -> torch.Tensor:
        """Returns the rows at these indices, which broadcast together. On a dim of size 1, any index means 0."""
        item, head, row = (index % size for index, size in zip((item, head, row), self._shape, strict=False))
        chosen = noise.bits_at(self._tensor, self._seed, item, head, row) % np.uint64(self._rows)
        chosen_in_item = torch.from_numpy(chosen.astype(np.int64) + item % self._items * self._rows)
        found = self._table.index_select(0, chosen_in_item.flatten().to(self._table.device))
        return found.view(*chosen_in_item.shape, -1)

    def fill(self, view: torch.Tensor) -> None:
        view = view[(None,) * (4 - view.dim())]
        for piece in pieces(view.shape):
            item, head, row = np.ix_(*(np.arange(part.start, part.stop) for part in piece))
            view[piece] = self.rows(item, head, row)


def pieces(shape: Shape, whole_heads: bool = False) -> Iterator[tuple[slice, ...]]:
    """Cuts the first three dims of four, or the first two, into parts that are cheap to copy."""
    dims = 2 if whole_heads else 3
    cuts = []
    for dim, size in enumerate(shape[:dims]):
        step = max(1, ELEMENTS_PER_PIECE // max(16, math.prod(shape[dim + 1 :])))
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*cuts)
