"""Which keys each query sees under a mask pattern."""

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import captured, noise
from sdpa_cases.problem import Problem, Shape

BIASED_MASKS = ("all", "holes", "dead_rows", "captured_bias")
_HIDDEN_BLOCK = 128  # keys: a whole first tile, so that the running maximum starts at -inf


def visible_keys(problem: Problem) -> NDArray[np.bool_]:
    """In the mask's own shape. Along a dim of size 1 the pattern is that of index 0."""
    if problem.pattern:
        return captured.visible_keys(problem)
    shape = _four_dims(problem)
    item, head, row, key = np.indices(shape, sparse=True)
    keys = shape[3]
    match problem.mask:
        case "holes" | "dead_rows":
            visible = (noise.uniform("holes", problem.seed, shape) < 0.6) | (key == (item + head + row) % keys)
            if problem.mask == "dead_rows":
                visible &= (item + head + row) % 3 != 1
        case "padding":
            visible = key < _unpadded_length(item, keys)
        case "left_padding":
            visible = key >= keys - _unpadded_length(item, keys)
        case "window":
            visible = abs(row - key) <= problem.window
        case "lower":
            visible = key <= row
        case "lower_right":
            visible = key <= row + keys - shape[2]
        case "padded_lower":
            visible = (key <= row + keys - shape[2]) & (key >= keys - _unpadded_length(item, keys))
        case "late":
            visible = key >= min(_HIDDEN_BLOCK, keys - 1)
        case "one_dead_row":
            visible = (item > 0) | (head > 0) | (row != shape[2] // 2)
        case _:
            visible = np.ones(shape, dtype=np.bool_)
    return np.broadcast_to(visible, shape).reshape(problem.shape("mask")).copy()


def visible_bias(problem: Problem) -> noise.Floats:
    """What an additive mask adds to visible scores: 0 in the patterns that models build, noise in the others."""
    if problem.mask in BIASED_MASKS:
        return noise.normal("bias", problem.seed, _four_dims(problem)).reshape(problem.shape("mask"))
    return np.zeros(problem.shape("mask"))


def _four_dims(problem: Problem) -> Shape:
    return (1, 1, 1, *problem.shape("mask"))[-4:]


def _unpadded_length(item: NDArray[np.int_], keys: int) -> NDArray[np.int_]:
    """3/4, 1/4, 2/4 and all of the keys, in turn."""
    quarters = np.array([3, 1, 2, 4]).take(item, mode="wrap")
    return np.asarray(keys * quarters // 4).clip(min=1)
