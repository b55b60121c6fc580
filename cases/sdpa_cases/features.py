"""What other libraries' attention has and SDPA lacks: windows, caches, key lengths and rotary embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import noise, requests
from sdpa_cases.problem import Problem

_QUARTERS = {"ragged": (3, 1, 2, 4), "empty": (0, 3, 4, 1)}


def key_lengths(problem: Problem) -> list[int]:
    """How many keys of each batch item are no padding."""
    if problem.requests:
        return [each.keys for each in requests.parse(problem.requests)[0]]
    quarters = _QUARTERS.get(problem.lengths, (4,))
    return [-(-problem.kv_len * quarters[item % len(quarters)] // 4) for item in range(problem.batch)]


def keywords(problem: Problem) -> dict[str, Any]:
    found = {axis: value for axis, value in problem.features.items() if axis != "and_causal"}
    return found | ({"lengths": key_lengths(problem)} if "lengths" in found else {})


def hidden_by_position(problem: Problem, rows: slice, lengths: Sequence[int] | None = None) -> NDArray[np.bool_]:
    """Of the shape (batch, 1, rows, keys). `lengths` stands in for the problem's own."""
    length = np.array(key_lengths(problem) if lengths is None else lengths).reshape(-1, 1, 1, 1)
    queries = np.array(
        [each.queries for each in requests.parse(problem.requests)[0]] if problem.requests else [problem.q_len]
    )
    queries = queries.reshape(-1, 1, 1, 1)
    offset = length - queries if problem.offset == "end" or problem.requests else int(problem.offset or problem.past)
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
    positions: NDArray[np.int64]  # (batch, tokens)


def rotation(problem: Problem) -> Rotation:
    tokens, pairs = max(problem.q_len, problem.kv_len - problem.past), (problem.rotary_dim or problem.head_dim) // 2
    # From the tangent of half the angle, since cos and sin round differently between platforms.
    tangent = noise.normal("angle", problem.seed, (2 * tokens, pairs))
    positions = noise.uniform("position", problem.seed, (problem.batch, tokens)) * 2 * tokens
    return Rotation((1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2), positions.astype(np.int64))
