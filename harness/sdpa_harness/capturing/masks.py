"""Keeps a user's data out of a capture's mask patterns. A graph model's mask, for one, is its adjacency matrix."""

import functools
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.captured import pack_pattern
from sdpa_harness.capturing.describe import Described

_MAX_BREAKS = 2  # Padding may interrupt the order of a mask's rows at its start and at its end.
_LEVELS = 2**16


def visible_keys(bits: bytes, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Unpacks a pattern, with the dims (batch items and heads, rows, keys)."""
    rows, keys = (1, *shape)[-2:]
    visible = np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape)).view(np.bool_)
    return visible.reshape(math.prod(shape[:-2]), rows, keys)


def lengths_describe(visible: NDArray[np.bool_]) -> bool:
    """Returns whether a mask holds only padding, causality, a window, a prefix or the lengths of packed sequences."""
    counts, starts = visible.sum(-1), visible.argmax(-1)
    ends = np.where(counts, visible.shape[-1] - visible[..., ::-1].argmax(-1), 0)
    if (ends - starts != counts).any():  # A row has a hole.
        return False
    if visible.shape[1] == 1:  # Left padding in a cache that is not full yet gives spans with a common end.
        return len(np.unique(ends[(starts > 0) & (ends < visible.shape[-1])])) <= 1
    start_steps, end_steps = np.diff(starts), np.diff(ends)
    slides = (start_steps >= 0) & (start_steps <= 1) & (end_steps >= 0) & (end_steps <= 1)
    grows = (start_steps == 0) & (end_steps >= 0)
    starts_a_sequence = starts[:, 1:] == ends[:, :-1]
    return bool((~(slides | grows | starts_a_sequence)).sum(-1).max() <= min(_MAX_BREAKS, visible.shape[1] // 4))


def without_data(described: Described) -> Described:
    """Returns the call with a drawn pattern in its case, unless lengths describe the real one."""
    problem = described.case.problem
    if described.pattern is None or not (drawn := _drawn_like(described.pattern, problem.shape("mask"))):
        return described
    case = replace(described.case, problem=replace(problem, pattern=drawn[0]))
    notes = filter(None, [described.note, "recorded with a mask drawn like its own; --values keeps the real one"])
    return replace(described, case=case, pattern=drawn[1], note="; ".join(notes))


@functools.lru_cache(maxsize=2)  # A model's layers share one or two masks.
def _drawn_like(bits: bytes, shape: tuple[int, ...]) -> tuple[str, bytes] | None:
    """Only the number of rows that see no key and two digits of the density carry over."""
    visible = visible_keys(bits, shape)
    by_head = visible.reshape(shape) if len(shape) == 4 else visible[:, None]
    if not visible.size or ((by_head == by_head[:, :1]).all() and lengths_describe(visible)):
        return None
    counts, keys = visible.sum(-1).ravel(), visible.shape[-1]
    keys_per_row = float(f"{counts[counts > 0].mean():.2g}")
    generator = np.random.default_rng(0)
    # Each row gets one key for certain, and each other by chance.
    threshold = round(_LEVELS * (keys_per_row - 1) / max(keys - 1, 1))
    drawn = generator.integers(_LEVELS, size=(len(counts), keys), dtype=np.uint16) < min(threshold, _LEVELS - 1)
    drawn[np.arange(len(counts)), generator.integers(keys, size=len(counts))] = True
    drawn[generator.permutation(len(counts))[: np.count_nonzero(counts == 0)]] = False
    return pack_pattern(drawn)
