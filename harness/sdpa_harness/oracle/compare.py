"""One output held against its expected values."""

import math
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from sdpa_harness.devices import read_at_once
from sdpa_harness.oracle.aggregates import Aggregates
from sdpa_harness.oracle.expected import Expected
from sdpa_harness.oracle.location import picture, strip, wrong_indices
from sdpa_harness.results.records import Finding, Kind


@dataclass(frozen=True)
class Comparison:
    ratio: float  # the largest error over budget; infinite for NaN
    finding: Finding | None = None


def _changes_operators(kind: type) -> bool:
    """Whether a subclass's values may differ from those in its memory."""
    ours = (torch.Tensor, torch.nn.Parameter, *torch.Tensor.__mro__)
    switched_off = torch._C._disabled_torch_function_impl
    return any(
        vars(base).get(hook, switched_off) is not switched_off
        for base in kind.__mro__
        if base not in ours
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def as_plain_tensor(found: object) -> object:
    """A subclass that is no more than a label loses it, so that none of its methods is called."""
    if type(found) is torch.Tensor or not isinstance(found, torch.Tensor) or _changes_operators(type(found)):
        return found
    return torch.Tensor.as_subclass(found, torch.Tensor)


def check_form(name: str, found: object, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Finding | None:
    if not isinstance(found, torch.Tensor):
        return Finding("type", f"{name} is {type(found).__name__}, expected a tensor", tensor=name)
    if type(found) is not torch.Tensor and _changes_operators(type(found)):
        return Finding("type", f"{name} is the tensor subclass {type(found).__name__}, expected a plain tensor", name)
    if found.layout != torch.strided or found.is_nested:
        return Finding("type", f"{name} is not a dense tensor", tensor=name)
    wanted: dict[Kind, object] = {"shape": shape, "dtype": dtype, "device": device}
    for kind, expected in wanted.items():
        if getattr(found, kind) != expected:
            return Finding(kind, f"{name} has {kind} {getattr(found, kind)}, expected {expected}", tensor=name)
    return None


def compare(name: str, found: torch.Tensor, expected: Expected, aggregates: Aggregates | None = None) -> Comparison:
    found = found.detach().to(expected.value.device)
    error = found.double() - expected.value
    ratio, *sums = read_at_once((error / expected.budget).abs_().max(), *(aggregates.sums(error) if aggregates else ()))
    if not ratio <= 1:
        # Infinity is the right answer where the true value is within its budget of overflowing.
        largest, found = torch.finfo(found.dtype).max, found.double()
        error = found.clamp(-largest, largest) - expected.value.clamp(-largest, largest)
        ratios = (error.abs() / expected.budget).nan_to_num(nan=math.inf, posinf=math.inf)
        ratios = ratios.masked_fill(expected.budget == math.inf, 0)
        if (ratio := float(ratios.max())) > 1:
            return _worst_element(name, found, expected.value.expand_as(found), ratios)
        sums = read_at_once(*aggregates.sums(error)) if aggregates else []
    if aggregates is None:
        return Comparison(ratio)

    (bias, excess), noise = aggregates.bias(sums[0]), aggregates.noise(sums[1])
    if max(bias, noise) <= 1:
        return Comparison(max(ratio, bias, noise))
    if bias > noise:
        direction = "large" if excess > 0 else "small"
        message = f"{name} is {abs(excess):.3%} too {direction} on average: {bias:.3g} times the limit"
        return Comparison(bias, Finding("bias", message, tensor=name, ratio=bias))
    message = f"the rms error of {name} is {noise:.3g} times the limit, though no element is over its budget"
    return Comparison(noise, Finding("noise", message, tensor=name, ratio=noise))


def index_of_largest(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(int(tensor.cpu().double().argmax()), tensor.shape))


def _worst_element(name: str, found: torch.Tensor, expected: torch.Tensor, ratios: torch.Tensor) -> Comparison:
    index, wrong = index_of_largest(ratios), (ratios > 1).cpu().numpy()
    worst, wanted, along_dims = float(found[index]), float(expected[index]), wrong_indices(wrong)
    finite, plane, count = math.isfinite(worst), index[:-2], int(np.count_nonzero(wrong))
    ratio = float(ratios[index]) if finite else math.inf
    digits = 17 if abs(worst - wanted) < 1e-4 * abs(wanted) else 6
    message = (
        f"{name}{list(index)} is {worst:.{digits}g}, expected {wanted:.{digits}g}: {ratio:.3g} times its budget"
        f" ({count:,} of {ratios.numel():,} elements are over)"
    )
    finding = Finding(
        "mismatch" if finite else "nonfinite",
        message,
        tensor=name,
        index=index,
        found=worst if finite else str(worst),
        expected=wanted,
        ratio=ratio if math.isfinite(ratio) else None,
        count=count,
        shape=tuple(ratios.shape),
        where=[strip(indices, size) for indices, size in zip(along_dims, wrong.shape, strict=True)],
        first=tuple(indices[0] for indices in along_dims),
        picture=picture(wrong[plane], ~found[plane].isfinite().cpu().numpy()) if len(index) >= 2 else None,
    )
    return Comparison(ratio, finding)


def renamed(finding: Finding, kind: Kind, context: str) -> Finding:
    return msgspec.structs.replace(finding, kind=kind, message=f"{context}: {finding.message}")
