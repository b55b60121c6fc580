"""Generates the kinds of values, each meant to make one family of faults large. docs/cases.md lists them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.operands import noise
from sdpa_cases.operands.noise import Floats
from sdpa_cases.problem import Problem

_NEGATIVE_LOGIT = -120  # exp() of it underflows in float32.
_PICK_GAP = 12  # The logit of a picked key is this far above the runner-up's.

# Each is a formula of normal noise, of such noise for each head and feature, and of a shift that Q and K share.
# Reproduction scripts quote these formulas, so they must work on torch tensors too.
FROM_NOISE: dict[str, dict[str, Callable[..., Any]]] = {
    "normal": {},
    "large": dict.fromkeys("qk", lambda normal, **_: 3 * normal),
    "negative": {
        "q": lambda normal, shift, **_: shift + normal,
        "k": lambda normal, shift, **_: normal / 4 - shift,
    },
    "overflow": dict.fromkeys("qk", lambda normal, **_: 256 * normal),
    "negative_overflow": {
        "q": lambda normal, **_: 256 * abs(normal),
        "k": lambda normal, **_: -256 * abs(normal),
    },
    "wide": {
        **dict.fromkeys("qv", lambda normal, **_: 2**20 * normal),
        "k": lambda normal, **_: normal / 2**20,
    },
    "offset": {"v": lambda normal, by_feature, **_: 64 + 12 * by_feature + normal},
    # This number is exact in bf16, and one rounding of its logit is beyond what exp() can take.
    "constant": dict.fromkeys("qk", lambda normal, **_: 0 * normal + 133120),
}


def draw(problem: Problem, tensor: str) -> Floats:
    """Returns the float64 values of Q, K, V or grad_out, with size 1 along each dim on which they repeat."""
    shape = problem.distinct_shape(tensor)
    normal = noise.normal(tensor, problem.seed, shape)
    if formula := FROM_NOISE.get(problem.values, {}).get(tensor):
        by_feature = noise.normal("offset", problem.seed, (*shape[:2], 1, shape[3]))
        return np.asarray(formula(normal=normal, by_feature=by_feature, shift=shift(problem)))
    match problem.values, tensor:
        case "pick" | "pair", "q":
            return (_picking_queries(problem) / _feature_sizes(problem))[tuple(map(slice, shape))]
        case "pick" | "pair", "k":
            keys = _codes(problem, np.arange(shape[2])) * _feature_sizes(problem)
            return np.broadcast_to(keys[:, : shape[3]], shape).copy()
        case "count", "q":
            return np.zeros(shape)
        case "count", "v":
            # Key j adds 1 to feature j mod Dv, with alternating signs: the sum is near 0, so one key stands out.
            _, _, key, feature = np.indices(shape)
            return np.where(key % problem.v_dim == feature, 1.0 - 2 * (key // problem.v_dim % 2), 0.0)
    return normal


def shift(problem: Problem) -> float:
    return math.sqrt(-_NEGATIVE_LOGIT / math.sqrt(problem.head_dim))


def _feature_sizes(problem: Problem) -> Floats:
    """Returns a magnitude for each feature. Equal ones would all round the same way when scaled, unlike a model's."""
    return 1 + noise.uniform("feature", problem.seed, (problem.head_dim,))


def _bit_of_feature(problem: Problem) -> NDArray[np.int_]:
    return np.arange(problem.head_dim) % max(1, (problem.kv_len - 1).bit_length())


def _codes(problem: Problem, keys: NDArray[np.int_]) -> Floats:
    """Returns each key's index in binary, written as +1 and -1 and repeated across the features."""
    return np.asarray(1.0 - 2 * (keys[..., None] >> _bit_of_feature(problem) & 1))


def _picking_queries(problem: Problem) -> Floats:
    """Returns queries that each match one key's code. For `pair` the lowest bit is left out, so two keys tie."""
    span = 2 if problem.values == "pair" else 1
    query = np.arange(problem.batch * problem.heads * problem.q_len).reshape(problem.score_shape[:3])
    if problem.causal:
        # The target alternates between the last visible key and the first hidden one, which must not be picked.
        targets = np.minimum(query % problem.q_len + query % 2, problem.kv_len - 1)
    else:
        # The targets are the ends of the row first, then the edges of ever smaller tiles, then the rest.
        keys = np.arange(0, problem.kv_len, span)
        tile = np.maximum(keys & -keys, (keys + span) & -(keys + span))
        tile[[0, -1]] = 2 * problem.kv_len
        targets = keys[np.argsort(-tile, kind="stable")][query % len(keys)]
    bits = _bit_of_feature(problem)
    strength = _PICK_GAP / 2 * math.sqrt(problem.head_dim) / np.bincount(bits).min()
    return np.asarray(strength * _codes(problem, targets) * (bits >= span - 1))
