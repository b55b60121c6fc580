"""Tests of all of a tensor's errors together, for what the largest one cannot show."""

import math

from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_harness.oracle.budget import Expected

_RMS_OF_A_ROUNDING = 0.42  # as a share of the largest error, which is what the noise counts
_SIGMAS = 6
_NOISE_FLOOR = 1.5 * _RMS_OF_A_ROUNDING  # half again that of a kernel that makes every rounding in the budget
_LEAN_OF_EXP = 1 / 4  # in units of roundoff: fast approximations of exp err to one side


def has_independent_errors(problem: Problem) -> bool:
    """These tests need many rows that differ from each other, with weights that differ too."""
    return (
        problem.values in ("normal", "large", "wide", "offset")
        and not problem.data
        and not any(problem.repeats(tensor) or problem.overlap(tensor) for tensor in problem.tensors)
        and problem.broadcast == "none"
        and min(problem.head_dim, problem.v_dim, problem.kv_len) >= 8
        and problem.batch * problem.heads * problem.q_len >= 16
        and abs(problem.effective_scale) * math.sqrt(problem.head_dim) >= 1 / 4
    )


class Aggregates:
    """Both figures are errors over their limit, so that above 1 is a failure."""

    def __init__(self, expected: Expected, rounded: Tensor, unit: float) -> None:
        """`rounded` is the expected value in the output's dtype."""
        self._scale = expected.noise + expected.slack
        self._judged = self._scale.isfinite() & rounded.isfinite() & (expected.value != 0)
        rows = int(self._judged.any(-1).sum())
        # The errors within one row share their causes, so rows count as the samples.
        self._noise_limit = _NOISE_FLOOR + _SIGMAS * _RMS_OF_A_ROUNDING / math.sqrt(2 * rows) if rows else math.inf

        self._weights = self._only_judged(expected.value / self._scale.square())
        size = self._weights.abs()
        self._energy = float((self._weights * expected.value).sum())
        allowed = self._only_judged(size * (expected.lean + expected.slack)).sum()
        chance = _SIGMAS * _RMS_OF_A_ROUNDING * self._only_judged(size * expected.noise).sum(-1).square().sum().sqrt()
        ideal = self._lean(rounded - expected.value)
        self._lean_limit = float(allowed + chance) + abs(ideal) + _LEAN_OF_EXP * unit * self._energy

    def bias(self, error: Tensor) -> tuple[float, float]:
        """The figure, and the relative amount by which the tensor is too large."""
        lean = self._lean(error)
        return (abs(lean) / self._lean_limit, lean / self._energy) if self._energy else (0.0, 0.0)

    def noise(self, error: Tensor) -> float:
        squares = self._only_judged(error / self._scale).square().sum()
        return float((squares / self._judged.sum().clamp(min=1)).sqrt()) / self._noise_limit

    def _lean(self, error: Tensor) -> float:
        return float(self._only_judged(self._weights * error).sum())

    def _only_judged(self, tensor: Tensor) -> Tensor:
        return tensor.masked_fill(~self._judged, 0)
