"""Dropout, seen through the public call alone: a one-hot V turns the output into the weights themselves."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sdpa_harness.checks.calls import Subject
from sdpa_harness.oracle.bits import same
from sdpa_harness.oracle.compare import Oracle, index_of_largest
from sdpa_harness.oracle.reference import Interpretation, Operands
from sdpa_harness.results.records import Finding

_SURPRISE = 35  # A fair generator fails one test with a chance of about exp(-35). Each offset has a test.
_THRESHOLD_STEP = 2.0**-8  # Flash attention compares 8 random bits with the rate.


@dataclass(frozen=True)
class Dropout:
    oracle: Oracle  # It judges by the weights that were kept.
    weights: int  # This many could have been dropped.
    findings: list[Finding]


def examine(subject: Subject, without_dropout: Oracle) -> Dropout:
    """Recover the kept set under the check's seed, and test it."""
    weights = _recover_weights(subject)
    tested = without_dropout.memo.answer(
        ("dropout", subject.conventions), [weights], lambda: _tested(subject, weights, without_dropout.device)
    )
    frozen = _advances(subject, tested.weights)
    return replace(tested, findings=[*tested.findings, frozen]) if frozen else tested


def _tested(subject: Subject, weights: Tensor, device: torch.device) -> Dropout:
    found, fair = weights.to(device).double(), _weights_without_dropout(subject, device)
    keep, seen = found != 0, fair > 0
    oracle = Oracle(subject.problem, device, keep)
    if not found.isfinite().all():  # Such weights tell nothing of the rate or the scale.
        return Dropout(oracle, 0, [Finding("nonfinite", "with Q = 0 and a one-hot V, out is not finite", "out")])
    findings = [
        wrong_rate(keep[seen], subject.problem.dropout),
        _rescaling(subject, found[keep & seen], fair[keep & seen]),
        _independence(keep, seen),
    ]
    return Dropout(oracle, int(seen.sum()), [finding for finding in findings if finding])


def _recover_weights(subject: Subject) -> Tensor:
    """Sets Q to 0, since a weight that underflows would read as dropped."""
    keys, width = subject.problem.kv_len, subject.problem.v_dim
    parts = []
    with subject.changing("qv") as (q, v):
        q.zero_()
        for start in range(0, keys, width):
            v.zero_()
            v[..., start : start + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
            parts.append(subject.forward()[..., : keys - start])
    return torch.cat(parts, dim=-1)


def _weights_without_dropout(subject: Subject, device: torch.device) -> Tensor:
    operands = Operands(subject.problem, device)
    operands.q = torch.zeros_like(operands.q)
    blocks = [rows.p.masked_fill(rows.empty, 0) for rows in operands.blocks(Interpretation(subject.conventions))]
    return torch.cat(blocks, dim=-2).flatten(1, 2)


def _chance_limit(variance: Tensor | float) -> Tensor | float:
    """Bernstein's bound on a sum of independent terms, each at most 1 in size."""
    return (2 * _SURPRISE * variance) ** 0.5 + 2 * _SURPRISE / 3


def wrong_rate(keep: Tensor, rate: float) -> Finding | None:
    count, dropped = keep.numel(), int((~keep).sum())
    if abs(dropped - rate * count) <= _chance_limit(count * rate * (1 - rate)) + _THRESHOLD_STEP * count:
        return None
    return Finding("dropout_rate", f"dropped {dropped / count:.2%} of {count:,} weights, not {rate:.2%}")


def _rescaling(subject: Subject, found: Tensor, fair: Tensor) -> Finding | None:
    if not found.numel():
        return None
    rate, precision = subject.problem.dropout, Interpretation(subject.conventions).precision(subject.problem)
    factor = float(found.sum() / fair.sum())
    # A kernel may rescale by the rate that its threshold really gives; the comparison that follows has the last word.
    if abs(factor * (1 - rate) - 1) <= 8 * precision.unit + _THRESHOLD_STEP / (1 - rate):
        return None
    return Finding("dropout_scale", f"kept weights are multiplied by {factor:.4g}, not {1 / (1 - rate):.4g}")


def _independence(keep: Tensor, seen: Tensor) -> Finding | None:
    """Correlate the kept set with itself at every offset in batch, head, row and key."""
    share = float(keep[seen].double().mean()) if seen.any() else 0.0
    size = [_quick_to_transform(2 * length - 1) for length in keep.shape]

    def autocorrelation(tensor: Tensor) -> Tensor:
        # Not torch.fft: on Intel CPUs with AVX-512, MKL's transform over four dims corrupts the heap.
        spectrum = np.fft.rfftn(tensor.cpu().numpy(), size, range(4))
        return torch.from_numpy(np.fft.irfftn(np.square(spectrum.real) + np.square(spectrum.imag), size, range(4)))

    pairs = autocorrelation(seen.double()).round().clamp(min=0)
    covariance = autocorrelation((keep.double() - share) * seen)
    excess = covariance.abs() / _chance_limit(pairs * (share * (1 - share)) ** 2)
    excess[0, 0, 0, 0] = 0
    if excess.max() <= 1:
        return None
    index = index_of_largest(excess)
    offsets = tuple(at if at < length else at - full for at, length, full in zip(index, keep.shape, size, strict=True))
    apart = ", ".join(
        f"{abs(offset)} in {dim}"
        for offset, dim in zip(offsets, ("batch", "head", "row", "key"), strict=True)
        if offset
    )
    correlation = float(covariance[index] / pairs[index]) / (share * (1 - share))
    return Finding(
        "dropout_correlated",
        f"the kept set has a correlation of {correlation:.2f} at a distance of {apart}",
        index=offsets,
    )


def _quick_to_transform(least: int) -> int:
    return min(factor << ((least - 1) // factor).bit_length() for factor in (1, 3, 5, 9))


def _advances(subject: Subject, weights: int) -> Finding | None:
    """Two calls in a row must not drop the same weights."""
    rate = subject.problem.dropout
    if weights * min(rate, 1 - rate) < 4 * _SURPRISE:
        return None
    with subject.changing("q") as (q,):
        q.zero_()
        if not same(subject.forward(), subject.forward(reseed=False)):
            return None
    return Finding("dropout_frozen", "two calls in a row dropped the same weights")
