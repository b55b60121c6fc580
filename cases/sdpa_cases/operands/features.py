"""Builds the inputs of features that SDPA lacks: windows, caches, key lengths and rotary embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.operands import noise
from sdpa_cases.problem import Problem


def keywords(problem: Problem) -> dict[str, Any]:
    found = {axis: value for axis, value in problem.features.items() if axis != "and_causal"}
    return found | ({"lengths": problem.key_lengths} if "lengths" in found else {})


def hidden_by_position(problem: Problem, rows: slice, lengths: Sequence[int] | None = None) -> NDArray[np.bool_]:
    """Returns which keys are hidden, as (batch, 1, rows, keys). `lengths` overrides the problem's key lengths."""
    length = np.array(problem.key_lengths if lengths is None else lengths).reshape(-1, 1, 1, 1)
    queries = np.array(problem.query_lengths).reshape(-1, 1, 1, 1)
    offset = length - queries if problem.causal_offset is None else problem.causal_offset
    key, row = np.arange(problem.kv_len), np.arange(problem.q_len)[rows, None]
    ahead = key - (row + offset)
    hidden = (key >= length) | (row >= queries) | (problem.is_causal & (ahead > 0))
    hidden |= (problem.left >= 0) & (ahead < -problem.left)
    hidden |= (problem.right >= 0) & (ahead > problem.right)
    return np.asarray(hidden | (key >= (problem.mask_keys or problem.kv_len)))


@dataclass(frozen=True)
class Rotation:
    """A table of cosines and sines, and each token's row in it. Queries and new keys start at token 0."""

    cos: noise.Floats
    sin: noise.Floats
    positions: NDArray[np.int64]  # Its shape is (batch, tokens).


def rotation(problem: Problem) -> Rotation:
    tokens, pairs = max(problem.q_len, problem.kv_len - problem.past), (problem.rotary_dim or problem.head_dim) // 2
    # Both come from the tangent of half the angle, since cos and sin round differently between platforms.
    tangent = noise.normal("angle", problem.seed, (2 * tokens, pairs))
    positions = noise.uniform("position", problem.seed, (problem.batch, tokens)) * 2 * tokens
    return Rotation((1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2), positions.astype(np.int64))
