"""Finds which weights a kernel's dropout kept, and tests whether an unbiased random generator could have chosen them.

Only the kernel's public call is needed: with equal scores and a one-hot V, the output is the weights themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdpa_harness.oracle.bits import index_of_largest
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions, Precision
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.results.records import Finding

_LOG_ODDS = 35  # A correct generator fails one test with a chance of about exp(-35). Each offset has a test.
_THRESHOLD_STEP = 2.0**-8  # Flash attention compares 8 random bits with the rate.


class Dropout(NamedTuple):
    oracle: Oracle  # Its reference keeps the same weights as the kernel.
    findings: list[Finding]
    has_many_weights: bool = False  # With only a few, two calls could drop the same ones by chance.


def recover_weights(v: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    """Overwrites V to make each block of keys one-hot in turn, and joins the outputs that `forward` then gives."""
    keys, width = v.shape[-2:]
    parts = []
    v.zero_()
    for start in range(0, keys, width):
        ones = v[..., start : start + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
        parts.append(forward()[..., : keys - start])
        ones.zero_()
    return torch.cat(parts, dim=-1)


def check_weights(weights: Tensor, without_dropout: Oracle, conventions: Conventions) -> Dropout:
    """Tests the rate, scale and independence of the weights that a kernel gives for Q = 0."""
    problem, device = without_dropout.operands.problem, without_dropout.device
    operands = Operands(problem, device)
    operands.q = torch.zeros_like(operands.q)
    blocks = [rows.p.masked_fill(rows.empty, 0) for rows in operands.blocks(Interpretation(conventions))]
    found, undropped = weights.to(device).double(), torch.cat(blocks, dim=-2).flatten(1, 2)
    keep, visible = found != 0, undropped > 0
    oracle, rate = Oracle(problem, device, keep), problem.dropout
    if not found.isfinite().all():  # Such weights tell nothing of the rate or the scale.
        return Dropout(oracle, [Finding("nonfinite", "with Q = 0 and a one-hot V, out is not finite", "out")])
    findings = [
        wrong_rate(keep[visible], rate),
        _wrong_scale(found[keep & visible], undropped[keep & visible], rate, Precision.of(problem, conventions)),
        _correlation(keep, visible),
    ]
    has_many_weights = int(visible.sum()) * min(rate, 1 - rate) >= 4 * _LOG_ODDS
    return Dropout(oracle, [finding for finding in findings if finding], has_many_weights)


def _chance_limit(variance: Tensor | float) -> Tensor | float:
    """Bernstein's bound on a sum of independent terms, each at most 1 in size."""
    return (2 * _LOG_ODDS * variance) ** 0.5 + 2 * _LOG_ODDS / 3


def wrong_rate(keep: Tensor, rate: float) -> Finding | None:
    count, dropped = keep.numel(), int((~keep).sum())
    if abs(dropped - rate * count) <= _chance_limit(count * rate * (1 - rate)) + _THRESHOLD_STEP * count:
        return None
    return Finding("dropout_rate", f"dropped {dropped / count:.2%} of {count:,} weights, not {rate:.2%}")


def _wrong_scale(found: Tensor, undropped: Tensor, rate: float, precision: Precision) -> Finding | None:
    if not found.numel():
        return None
    factor = float(found.sum() / undropped.sum())
    # A kernel may rescale by the rate that its threshold really gives; the comparison with the reference is stricter.
    if abs(factor * (1 - rate) - 1) <= 8 * precision.unit + _THRESHOLD_STEP / (1 - rate):
        return None
    return Finding("dropout_scale", f"kept weights are multiplied by {factor:.4g}, not {1 / (1 - rate):.4g}")


def _correlation(keep: Tensor, visible: Tensor) -> Finding | None:
    """Correlates the dropout mask with itself at every offset in batch, head, row and key."""
    share = float(keep[visible].double().mean()) if visible.any() else 0.0
    # Each size is at least 2 * length - 1, and a power of two times a small factor, for which the FFT is fast.
    size = [min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9)) for length in keep.shape]

    def autocorrelation(tensor: Tensor) -> Tensor:
        # Not torch.fft: on Intel CPUs with AVX-512, MKL's transform over four dims corrupts the heap.
        spectrum = np.fft.rfftn(tensor.cpu().numpy(), size, range(4))
        return torch.from_numpy(np.fft.irfftn(np.square(spectrum.real) + np.square(spectrum.imag), size, range(4)))

    pairs = autocorrelation(visible.double()).round().clamp(min=0)
    covariance = autocorrelation((keep.double() - share) * visible)
    excess = covariance.abs() / _chance_limit(pairs * (share * (1 - share)) ** 2)
    excess[0, 0, 0, 0] = 0
    if excess.max() <= 1:
        return None
    index = index_of_largest(excess)
    offsets = tuple(at if at < length else at - full for at, length, full in zip(index, keep.shape, size, strict=True))
    by_dim = zip(offsets, ("batch", "head", "row", "key"), strict=True)
    apart = ", ".join(f"{abs(offset)} in {dim}" for offset, dim in by_dim if offset)
    correlation = float(covariance[index] / pairs[index]) / (share * (1 - share))
    message = f"the dropout mask has a correlation of {correlation:.2f} at a distance of {apart}"
    return Finding("dropout_correlated", message, index=offsets)
