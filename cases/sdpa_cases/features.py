"""Builds the inputs of features that SDPA lacks: windows, ALiBi, sinks, caches, key lengths and rotary embedding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdpa_cases import noise
from sdpa_cases.problem import Problem

# A kernel has a feature if its signature names these keywords.
KEYWORDS = {
    "left": ("window_size",),
    "right": ("window_size",),
    "softcap": ("softcap",),
    "alibi": ("alibi_slopes",),
    "sinks": ("sinks",),
    "lse": ("return_lse",),
    "fp8_cache": ("k_scale", "v_scale"),
}
# With these scales, an fp8 value times its scale is exact in every dtype. V can hold exactly 1, as the invariants need.
CACHE_SCALES = {"k": 3 / 64, "v": 1 / 4}
LARGEST_FP8 = 448


def keywords(problem: Problem) -> dict[str, Any]:
    """Returns the features of a dense problem as keyword arguments, except those that are tensors."""
    found = {axis: value for axis, value in problem.features.items() if axis not in (*KEYWORDS, "and_causal")}
    if problem.lengths != "none":
        found["lengths"] = problem.key_lengths
    if problem.left >= 0 or problem.right >= 0:
        found["window_size"] = (problem.left, problem.right)
    if problem.softcap:
        found["softcap"] = problem.softcap
    if problem.lse:
        found["return_lse"] = True
    return found


def per_head(problem: Problem) -> dict[str, list[float]]:
    """Returns the ALiBi slopes and the sinks, by keyword. They have few bits, so that they are exact in any dtype."""
    if not (problem.alibi or problem.sinks):
        return {}
    head, uniform = np.arange(problem.heads), noise.uniform("heads", 0, (2, problem.heads))
    found = {}
    if problem.alibi:  # These are not the usual slopes, which a kernel could work out without reading them.
        found["alibi_slopes"] = ((8 + np.floor(8 * uniform[0])) / 2 ** (5 + 3 * head % 8)).tolist()
    if problem.sinks:  # The first head's sink weighs about as much as all keys together. Others weigh more, or less.
        quarters = 3 * problem.kv_len.bit_length() + np.floor(4 * uniform[1]) + np.array([0, -9, 7, -30])[head % 4]
        found["sinks"] = (quarters / 4).tolist()
    return found


def key_distances(problem: Problem, rows: slice, *, bottom_right: bool = False) -> NDArray[np.int64]:
    """Returns how far each key lies after each query's position, as (batch, 1, rows, keys).

    `bottom_right` says that the kernel aligns the last query with the last key. A problem's own offset overrides it.
    """
    length, queries = _per_batch_item(problem.key_lengths), _per_batch_item(problem.query_lengths)
    at_the_end = problem.causal_offset is None or (bottom_right and not problem.causal_offset)
    offset = length - queries if at_the_end else np.full_like(length, problem.causal_offset)
    return np.asarray(np.arange(problem.kv_len) - (np.arange(problem.q_len)[rows, None] + offset))


def hidden_by_position(problem: Problem, rows: slice, *, bottom_right: bool = False) -> NDArray[np.bool_]:
    """Returns which keys are hidden. The shape and the arguments are those of `key_distances`."""
    length, queries = _per_batch_item(problem.key_lengths), _per_batch_item(problem.query_lengths)
    key, row = np.arange(problem.kv_len), np.arange(problem.q_len)[rows, None]
    ahead = key_distances(problem, rows, bottom_right=bottom_right)
    hidden = (key >= length) | (row >= queries) | (problem.is_causal & (ahead > 0))
    hidden |= (problem.left >= 0) & (ahead < -problem.left)
    hidden |= (problem.right >= 0) & (ahead > problem.right)
    return np.asarray(hidden | (key >= (problem.axis("mask_keys") or problem.kv_len)))


def _per_batch_item(numbers: list[int]) -> NDArray[np.int64]:
    return np.array(numbers).reshape(-1, 1, 1, 1)


@dataclass(frozen=True)
class Rotation:
    """A table of cosines and sines, and each token's row in it. Queries and new keys start at token 0."""

    cos: noise.Floats
    sin: noise.Floats
    positions: NDArray[np.int64]  # Its shape is (batch, tokens).


def rotation(problem: Problem) -> Rotation:
    tokens = max(problem.q_len, problem.kv_len - problem.axis("past"))
    pairs = (problem.axis("rotary_dim") or problem.head_dim) // 2
    # cos and sin are computed from the tangent of half the angle, since np.cos and np.sin differ by platform.
    tangent = noise.normal("angle", problem.seed, (2 * tokens, pairs))
    positions = noise.uniform("position", problem.seed, (problem.batch, tokens)) * 2 * tokens
    return Rotation((1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2), positions.astype(np.int64))
