"""Computes fingerprints: short checksums that show a change in an output, the generated inputs or torch's MATH."""

import functools
import math
import zlib

import numpy as np
import torch

from sdpa_cases import Case, noise
from sdpa_cases.axes import AXIS_CHOICES
from sdpa_cases.values import values
from sdpa_harness.oracle.reference import math_outputs
from sdpa_harness.results.records import ReferenceFingerprint

_PERIOD = 4099  # The weights of the projection repeat after so many elements.
_one_period = functools.cache(lambda: noise.normal("fingerprint", 0, (_PERIOD,)))


@functools.lru_cache(maxsize=1)
def _weights(size: int) -> noise.Floats:
    return np.resize(_one_period(), size)


def _projection(tensor: torch.Tensor, least_norm: float = 0.0) -> float:
    """Returns a weighted sum divided by the norm, so about 1. numpy sums in the same order with any thread count."""
    flat = tensor.detach().cpu().double().numpy().ravel()
    norm = max(least_norm, math.sqrt(np.square(flat).sum()))
    return float((flat * _weights(flat.size)).sum()) / norm if 0 < norm < math.inf else 0.0


def output_fingerprint(out: torch.Tensor) -> int:
    """Returns the last four digits of the projection in units of eps / 64, so that a change in rounding shows."""
    return round(_projection(out) / torch.finfo(out.dtype).eps * 64) % 10_000


def digest_of(tensor: torch.Tensor) -> int:
    """Returns a checksum of the tensor's bits, whatever its layout."""
    flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def sample_of(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Copies at most this many evenly spaced elements to the CPU. An odd step visits every column of a matrix."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten()
    return flat[:: math.ceil(flat.numel() / most) | 1].to("cpu", copy=True)


def _reference_cases() -> list[Case]:
    """Covers each kind of values and each mask. Where huge logits make outputs unstable, only inputs are compared."""
    plain = {"dtype": "bf16", "heads": 2, "q_len": 5, "kv_len": 9, "head_dim": 8}
    return [
        *(Case.of(**plain, values=kind) for kind in AXIS_CHOICES["values"]),
        *(Case.of(**plain, mask=mask, mask_type="additive", grads="qkvm") for mask in AXIS_CHOICES["mask"][1:]),
        Case.of(**{**plain, "dtype": "fp16"}, kv_heads=1, causal=True, scale=-0.5, grads="qkv"),
        Case.of(**{**plain, "dtype": "fp64"}, mask="dead_rows", k_layout="overlapping", grads="qkv"),
    ]


@functools.cache
@torch.enable_grad()
def reference_fingerprints() -> dict[str, ReferenceFingerprint]:
    found = {}
    for case in _reference_cases():
        given = b"".join(tensor.double().numpy().astype("<f8").tobytes() for tensor in values(case.problem).values())
        stable = case.problem.values not in ("overflow", "negative_overflow", "constant")
        outputs = math_outputs(case.problem, torch.device("cpu")).values() if stable else ()
        total = math.fsum(_projection(each, least_norm=1) for each in outputs)  # A gradient may be all roundoff.
        found[case.id] = ReferenceFingerprint(zlib.crc32(given), round(total, 11))
    return found
