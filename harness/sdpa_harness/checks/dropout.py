"""Tests a kernel's dropout through its public call alone.

With Q = 0 and a one-hot V, the output is the weights themselves, which shows which of them were kept.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdpa_harness.checks.calls import Caller
from sdpa_harness.oracle.bits import index_of_largest, same
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Precision
from sdpa_harness.oracle.dropout_rate import LOG_ODDS, THRESHOLD_STEP, chance_limit, wrong_rate
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.results.records import Finding


class Dropout(NamedTuple):
    oracle: Oracle  # Its reference keeps the same weights as the kernel.
    weights: int  # This many could have been dropped.
    findings: list[Finding]


def check_dropout(caller: Caller, without_dropout: Oracle) -> Dropout:
    """Finds the weights that are kept under the case's seed, and tests their rate, scale and independence."""
    weights, device = _recover_weights(caller), without_dropout.device
    key = ("dropout", caller.conventions)
    found = without_dropout.memo.get(key, [weights], lambda: _check_weights(caller, weights, device))
    return found._replace(findings=found.findings + _frozen_generator(caller, found.weights))


def _check_weights(caller: Caller, weights: Tensor, device: torch.device) -> Dropout:
    operands = Operands(caller.problem, device)
    operands.q = torch.zeros_like(operands.q)
    blocks = [rows.p.masked_fill(rows.empty, 0) for rows in operands.blocks(Interpretation(caller.conventions))]
    found, undropped = weights.to(device).double(), torch.cat(blocks, dim=-2).flatten(1, 2)
    keep, visible = found != 0, undropped > 0
    oracle = Oracle(caller.problem, device, keep)
    if not found.isfinite().all():  # Such weights tell nothing of the rate or the scale.
        return Dropout(oracle, 0, [Finding("nonfinite", "with Q = 0 and a one-hot V, out is not finite", "out")])
    findings = [
        wrong_rate(keep[visible], caller.problem.dropout),
        _wrong_scale(caller, found[keep & visible], undropped[keep & visible]),
        _correlation(keep, visible),
    ]
    return Dropout(oracle, int(visible.sum()), [finding for finding in findings if finding])


def _recover_weights(caller: Caller) -> Tensor:
    """Sets Q to 0, since a weight that underflows would read as dropped."""
    keys, width = caller.problem.kv_len, caller.problem.v_dim
    parts = []
    with caller.changing("qv") as (q, v):
        q.zero_()
        for start in range(0, keys, width):
            v.zero_()
            v[..., start : start + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
            parts.append(caller.forward()[..., : keys - start])
    return torch.cat(parts, dim=-1)


def _wrong_scale(caller: Caller, found: Tensor, undropped: Tensor) -> Finding | None:
    if not found.numel():
        return None
    rate, precision = caller.problem.dropout, Precision.of(caller.problem, caller.conventions)
    factor = float(found.sum() / undropped.sum())
    # A kernel may rescale by the rate that its threshold really gives; the comparison with the reference is stricter.
    if abs(factor * (1 - rate) - 1) <= 8 * precision.unit + THRESHOLD_STEP / (1 - rate):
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
    excess = covariance.abs() / chance_limit(pairs * (share * (1 - share)) ** 2)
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


def _frozen_generator(caller: Caller, weights: int) -> list[Finding]:
    """Two calls in a row must not drop the same weights."""
    rate = caller.problem.dropout
    if weights * min(rate, 1 - rate) < 4 * LOG_ODDS:  # With so few weights, that could happen by chance.
        return []
    with caller.changing("q") as (q,):
        q.zero_()
        is_frozen = same(caller.forward(), caller.forward(reseed=False))
    return [Finding("dropout_frozen", "two calls in a row dropped the same weights")] if is_frozen else []
