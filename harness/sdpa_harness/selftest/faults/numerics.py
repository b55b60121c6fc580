"""Plants faults in scales, ranges and roundings."""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled, tf32


def _truncated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds toward zero for bf16, and returns the tensor unchanged for other dtypes."""
    return (tensor.contiguous().view(torch.int32) & -(2**16)).view(torch.float32) if dtype == torch.bfloat16 else tensor


class _NumericalFault(Tiled):
    """The faults of this family lie in scales, ranges and roundings."""

    family = "numerics"


class ScaleIgnored(_NumericalFault):
    """Always uses the default scale."""

    def read(self, call: Call) -> None:
        call.scale = call.q.shape[3] ** -0.5


class ScaleLosesItsSign(_NumericalFault):
    """Applies the square root of the scale's size to both Q and K."""

    def read(self, call: Call) -> None:
        call.scale = abs(call.scale)


class ScaleFromPaddedHeadDim(_NumericalFault):
    """Takes the default scale from the head dim after padding it to a multiple of 8."""

    def read(self, call: Call) -> None:
        if call.scale == call.q.shape[3] ** -0.5:
            call.scale = (call.q.shape[3] + -call.q.shape[3] % 8) ** -0.5


class MaximumStartsAtZero(_NumericalFault):
    """Starts the running maximum at 0, so very negative rows underflow."""

    def first_peak(self, call: Call) -> float:
        return 0


class MaximumStartsFinite(_NumericalFault):
    """Starts the running maximum at -50,000."""

    def first_peak(self, call: Call) -> float:
        return -5e4


class ProductOverflowsHalf(_NumericalFault):
    """Lets Q·K overflow fp16 before the scale."""

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        return scores.masked_fill(scores > 65504 * abs(call.scale), math.inf) if call.dtype == torch.float16 else scores


class Bf16ThroughFp16(_NumericalFault):
    """Converts a bf16 V to fp16."""

    def read(self, call: Call) -> None:
        if call.dtype == torch.bfloat16:
            call.v = call.v.half()


class OutputTruncated(_NumericalFault):
    """In bf16, truncates the output instead of rounding it."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return _truncated(out, call.dtype).to(call.dtype)


class WeightsTruncated(_NumericalFault):
    """In bf16, truncates the weights instead of rounding them."""

    def rounded(self, call: Call, weights: Tensor) -> Tensor:
        return super().rounded(call, _truncated(weights, call.dtype))


class HalfAccumulator(_NumericalFault):
    """Keeps the running sums in the inputs' dtype."""

    def accumulate(self, call: Call, running: Tensor, decay: Tensor, addend: Tensor) -> Tensor:
        return (running * decay + addend).to(call.dtype).to(call.work)


class OutputLosesTwoBits(_NumericalFault):
    """In bf16, rounds the output to two bits fewer."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.dtype == torch.bfloat16:
            mantissa, exponent = out.frexp()
            out = torch.ldexp((mantissa * 64).round() / 64, exponent)
        return out.to(call.dtype)


class RaisedNoiseFloor(_NumericalFault):
    """In fp16, the output is off by 0.15% of itself, up and down in turn."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.dtype == torch.float16:
            out = out * (1 + 0.0015 * (1 - 2 * (torch.arange(out.shape[3], device=out.device) % 2)))
        return out.to(call.dtype)


class UndeclaredTf32(_NumericalFault):
    """Multiplies float32 in TF32."""

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        return tf32(left) @ tf32(right) if call.dtype == torch.float32 else left @ right


class Fp64SoftmaxInFp32(_NumericalFault):
    """Takes float64 exponentials in float32."""

    def exp(self, exponent: Tensor) -> Tensor:
        return exponent.float().exp().to(exponent.dtype)


class EpsilonInTheSum(_NumericalFault):
    """In fp16, adds 0.01 to the sum of the weights."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        return super().normalize(call, out, total + 0.01 * (call.dtype == torch.float16))


class NanBecomesZero(_NumericalFault):
    """Takes NaN for a row with no visible key."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return out.masked_fill(out.isnan(), 0).to(call.dtype)
