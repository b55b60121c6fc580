"""Computes which keys each query sees under a mask pattern, and what an additive mask adds to their scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import captured, noise
from sdpa_cases.problem import Problem, Shape

BIASED_MASKS = ("all", "holes", "dead_rows", "captured_bias")


def unpadded(item: Any, keys: int) -> Any:
    """Batch items have 3, 1, 2 and 4 quarters of the keys in turn, which are the digits of 4213 from the right."""
    return (keys * (4213 // 10 ** (item % 4) % 10) // 4).clip(min=1)


# Each is a formula of the indices item, head, row and key, of the sizes rows and keys, and of uniform noise.
# Reproduction scripts quote these formulas, so they must work on torch tensors too.
PATTERNS: dict[str, Callable[..., Any]] = {
    "all": lambda key, **_: key >= 0,
    "holes": lambda uniform, item, head, row, key, keys, **_: (uniform < 0.6) | (key == (item + head + row) % keys),
    "dead_rows": lambda uniform, item, head, row, key, keys, **_: (
        ((uniform < 0.6) | (key == (item + head + row) % keys)) & ((item + head + row) % 3 != 1)
    ),
    "padding": lambda item, key, keys, **_: key < unpadded(item, keys),
    "left_padding": lambda item, key, keys, **_: key >= keys - unpadded(item, keys),
    "window": lambda row, key, window, **_: abs(row - key) <= window,
    "lower": lambda row, key, **_: key <= row,
    "lower_right": lambda row, key, rows, keys, **_: key <= row + keys - rows,
    "padded_lower": lambda item, row, key, rows, keys, **_: (
        (key <= row + keys - rows) & (key >= keys - unpadded(item, keys))
    ),
    # A whole first tile is hidden, so that the running maximum starts at -inf.
    "late": lambda key, keys, **_: key >= min(128, keys - 1),
    "one_dead_row": lambda item, head, row, rows, **_: (item > 0) | (head > 0) | (row != rows // 2),
}


def visible_keys(problem: Problem) -> NDArray[np.bool_]:
    """Returns True for each visible key, in the mask's own shape. A dim of size 1 has the pattern of index 0."""
    if problem.pattern:
        return captured.visible_keys(problem)
    shape = _four_dims(problem)
    item, head, row, key = np.indices(shape, sparse=True)
    uniform = noise.uniform("holes", problem.seed, shape) if problem.mask in ("holes", "dead_rows") else None
    visible = PATTERNS.get(problem.mask, PATTERNS["all"])(
        item=item, head=head, row=row, key=key, rows=shape[2], keys=shape[3], window=problem.window, uniform=uniform
    )
    return np.broadcast_to(visible, shape).reshape(problem.shape("mask")).copy()


def visible_bias(problem: Problem) -> noise.Floats:
    """Returns what an additive mask adds to visible scores: noise for BIASED_MASKS, and 0 for the others."""
    if problem.mask in BIASED_MASKS:
        return noise.normal("bias", problem.seed, _four_dims(problem)).reshape(problem.shape("mask"))
    return np.zeros(problem.shape("mask"))


def _four_dims(problem: Problem) -> Shape:
    return (1, 1, 1, *problem.shape("mask"))[-4:]
