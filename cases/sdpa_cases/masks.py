"""Computes which keys each query sees under a mask pattern."""

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import captured, noise
from sdpa_cases.problem import Problem

BIASED_MASKS = ("all", "holes", "dead_rows", "captured_bias")  # If additive, these add noise to visible scores.


def visible_keys(problem: Problem) -> NDArray[np.bool_]:
    """Returns True for each visible key, in the mask's own shape. A dim of size 1 is computed as index 0."""
    if problem.pattern:
        return captured.visible_keys(problem)
    shape = (1, 1, 1, *problem.shape("mask"))[-4:]
    rows, keys = shape[2:]
    item, head, row, key = np.indices(shape, sparse=True)
    # Batch items have 3, 1, 2 and 4 quarters of the keys in turn.
    unpadded = (keys * np.array([3, 1, 2, 4])[item % 4] // 4).clip(min=1)
    visible = np.array(True)
    if problem.mask in ("holes", "dead_rows"):
        visible = (noise.uniform("holes", problem.seed, shape) < 0.6) | (key == (item + head + row) % keys)
    match problem.mask:
        case "dead_rows":
            visible &= (item + head + row) % 3 != 1
        case "padding":
            visible = key < unpadded
        case "left_padding":
            visible = key >= keys - unpadded
        case "window":
            visible = abs(row - key) <= problem.window
        case "lower":
            visible = key <= row
        case "lower_right":
            visible = key <= row + keys - rows
        case "padded_lower":
            visible = (key <= row + keys - rows) & (key >= keys - unpadded)
        case "late":  # A whole first tile is hidden, so that the running maximum starts at -inf.
            visible = key >= min(128, keys - 1)
        case "one_dead_row":
            visible = (item > 0) | (head > 0) | (row != rows // 2)
    return np.broadcast_to(visible, shape).reshape(problem.shape("mask")).copy()
