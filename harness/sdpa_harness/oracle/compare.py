"""One output held against its expected values."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from sdpa_harness.oracle.budget import Expected
from sdpa_harness.results.records import Finding


@dataclass(frozen=True)
class Comparison:
    ratio: float  # the largest error over budget; infinite for NaN
    finding: Finding | None = None


def check_form(name: str, found: object, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Finding | None:
    if not isinstance(found, torch.Tensor):
        return Finding("type", f"{name} is {type(found).__name__}, expected a tensor", tensor=name)
    for kind, expected in {"shape": shape, "dtype": dtype, "device": device}.items():
        if getattr(found, kind) != expected:
            return Finding(kind, f"{name} has {kind} {getattr(found, kind)}, expected {expected}", tensor=name)
    return None


def compare(name: str, found: torch.Tensor, expected: Expected) -> Comparison:
    largest = torch.finfo(found.dtype).max
    found = found.detach().to(expected.value.device).double()
    # Infinity is the right answer where the true value is within its budget of overflowing.
    error = (found.clamp(-largest, largest) - expected.value.clamp(-largest, largest)).abs()
    ratios = (error / expected.budget).nan_to_num(nan=math.inf, posinf=math.inf)
    ratios = ratios.masked_fill(expected.budget == math.inf, 0)
    ratio = float(ratios.max())
    if ratio <= 1:
        return Comparison(ratio)

    index = tuple(int(position) for position in np.unravel_index(int(ratios.argmax()), ratios.shape))
    worst, wanted, wrong = float(found[index]), float(expected.value[index]), int((ratios > 1).sum())
    finite = math.isfinite(worst)
    ratio = ratio if finite else math.inf
    digits = 17 if abs(worst - wanted) < 1e-4 * abs(wanted) else 6
    message = (
        f"{name}{list(index)} is {worst:.{digits}g}, expected {wanted:.{digits}g}: {ratio:.3g} times its budget"
        f" ({wrong:,} of {ratios.numel():,} elements are over)"
    )
    finding = Finding(
        "mismatch" if finite else "nonfinite",
        message,
        tensor=name,
        index=index,
        found=worst if finite else str(worst),
        expected=wanted,
        ratio=ratio if math.isfinite(ratio) else None,
    )
    return Comparison(ratio, finding)
