"""Tests whether the share of dropped weights is one that a fair generator could give."""

from torch import Tensor

from sdpa_harness.results.records import Finding

LOG_ODDS = 35  # A fair generator fails one test with a chance of about exp(-35). Each offset has a test.
THRESHOLD_STEP = 2.0**-8  # Flash attention compares 8 random bits with the rate.


def chance_limit(variance: Tensor | float) -> Tensor | float:
    """Bernstein's bound on a sum of independent terms, each at most 1 in size."""
    return (2 * LOG_ODDS * variance) ** 0.5 + 2 * LOG_ODDS / 3


def wrong_rate(keep: Tensor, rate: float) -> Finding | None:
    count, dropped = keep.numel(), int((~keep).sum())
    if abs(dropped - rate * count) <= chance_limit(count * rate * (1 - rate)) + THRESHOLD_STEP * count:
        return None
    return Finding("dropout_rate", f"dropped {dropped / count:.2%} of {count:,} weights, not {rate:.2%}")
