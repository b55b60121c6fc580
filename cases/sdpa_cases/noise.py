"""Generates random numbers as a function of an element's index.

Only integer arithmetic is used, so they are the same on every machine and library version. A smaller tensor is a
leading slice of a larger one, so shrinking a failing case keeps its values.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from sdpa_cases.problem import Shape

Floats = NDArray[np.float64]

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Applies the output function of SplitMix64."""
    state = state ^ (state >> np.uint64(30))
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def bits_at(stream: str, seed: int, *indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Returns 64 random bits per element, given one broadcastable index array per dim. `stream` adds to the seed."""
    state = _mix(np.array([zlib.crc32(stream.encode())], dtype=np.uint64)) + np.uint64(seed)
    for index in indices:
        state = _mix(_mix(state) + (index.astype(np.uint64) + np.uint64(1)) * _SPLITMIX_INCREMENT)
    return state


def uniform(stream: str, seed: int, shape: Shape) -> Floats:
    """Returns uniform noise in [0, 1)."""
    bits = bits_at(stream, seed, *np.indices(shape, sparse=True))
    return (bits >> np.uint64(11)).astype(np.float64) / 2.0**53


def normal(stream: str, seed: int, shape: Shape) -> Floats:
    """Returns noise of mean 0 and variance 1, never 0. It sums four uniforms, as log and cos differ by platform."""
    quarters = bits_at(stream, seed, *np.indices(shape, sparse=True))[..., None].view(np.uint16)
    total = quarters[..., 0].astype(np.float64)
    for quarter in (1, 2, 3):
        total += quarters[..., quarter]
    return (total - (2 * 0xFFFF + 0.5)) * (1.7320508075688772 / 2**16)
