"""Plants faults (deliberate bugs) in what a tiled kernel computes: scales and roundings, gradients, and dropout.

The harness must catch each of them. Each public class is the correct kernel, `Tiled`, with one step replaced, and its
docstring says how. `peak` is a row's largest score, and `total` is its softmax denominator.
"""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled, tf32, truncated_for

# numerics: these faults concern scales, ranges and roundings.


class ScaleIgnored(Tiled):
    """Always uses the default scale."""

    def read(self, call: Call) -> None:
        call.scale = call.q.shape[3] ** -0.5


class ScaleLosesItsSign(Tiled):
    """Applies the square root of the scale's size to both Q and K."""

    def read(self, call: Call) -> None:
        call.scale = abs(call.scale)


class ScaleFromPaddedHeadDim(Tiled):
    """Takes the default scale from the head dim after padding it to a multiple of 8."""

    def read(self, call: Call) -> None:
        if call.scale == call.q.shape[3] ** -0.5:
            call.scale = (call.q.shape[3] + -call.q.shape[3] % 8) ** -0.5


class MaximumStartsAtZero(Tiled):
    """Starts the running maximum at 0, so very negative rows underflow."""

    def initial_row_max(self, call: Call) -> float:
        return 0


class MaximumStartsFinite(Tiled):
    """Starts the running maximum at -50,000."""

    def initial_row_max(self, call: Call) -> float:
        return -5e4


class ProductOverflowsHalf(Tiled):
    """Lets Q·K overflow fp16 before the scale."""

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        return scores.masked_fill(scores > 65504 * abs(call.scale), math.inf) if call.dtype == torch.float16 else scores


class Bf16ThroughFp16(Tiled):
    """Converts a bf16 V to fp16."""

    def read(self, call: Call) -> None:
        if call.dtype == torch.bfloat16:
            call.v = call.v.half()


class OutputTruncated(Tiled):
    """In bf16, truncates the output instead of rounding it."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return truncated_for(call.dtype, out).to(call.dtype)


class WeightsTruncated(Tiled):
    """In bf16, truncates the weights instead of rounding them."""

    def rounded(self, call: Call, weights: Tensor) -> Tensor:
        return super().rounded(call, truncated_for(call.dtype, weights))


class HalfAccumulator(Tiled):
    """Keeps the running sums in the inputs' dtype."""

    def accumulate(self, call: Call, running: Tensor, decay: Tensor, addend: Tensor) -> Tensor:
        return (running * decay + addend).to(call.dtype).to(call.acc_dtype)


class OutputLosesTwoBits(Tiled):
    """In bf16, rounds the output to two bits fewer."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.dtype == torch.bfloat16:
            mantissa, exponent = out.frexp()
            out = torch.ldexp((mantissa * 64).round() / 64, exponent)
        return out.to(call.dtype)


class RaisedNoiseFloor(Tiled):
    """In fp16, the output is off by 0.15% of itself, up and down in turn."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.dtype == torch.float16:
            out = out * (1 + 0.0015 * (1 - 2 * (torch.arange(out.shape[3], device=out.device) % 2)))
        return out.to(call.dtype)


class UndeclaredTf32(Tiled):
    """Multiplies float32 in TF32."""

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        return tf32(left) @ tf32(right) if call.dtype == torch.float32 else left @ right


class Fp64SoftmaxInFp32(Tiled):
    """Takes float64 exponentials in float32."""

    def exp(self, exponent: Tensor) -> Tensor:
        return exponent.float().exp().to(exponent.dtype)


class EpsilonInTheSum(Tiled):
    """In fp16, adds 0.01 to the sum of the weights."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        return super().normalize(call, out, total + 0.01 if call.dtype == torch.float16 else total)


class NanBecomesZero(Tiled):
    """Turns NaN into 0, as if it came from a row with no visible key."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return out.masked_fill(out.isnan(), 0).to(call.dtype)


# gradients: these faults leave the forward right and make the backward wrong.


class _EditsGradients(Tiled):
    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(call, grad_out)
        self.edit(call, gradients)
        return gradients

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        """Changes the finished gradients in place."""


class DqTwoPercentOff(_EditsGradients):
    """In bf16, dQ is 2% too large."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        if call.dtype == torch.bfloat16:
            gradients["q"] *= 1.02


class LastRowOfDkUnwritten(_EditsGradients):
    """Past 512 keys, leaves the last row of dK at zero."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        if call.keys > 512:
            gradients["k"][:, :, -1] = 0


class LowLseGivesNan(_EditsGradients):
    """NaN in dQ with a mask, 64 keys in the last tile of 128, and a log-sum-exp below -88.7."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        if call.mask is not None and call.keys % 128 == 64:
            lse = call.saved["peak"] + call.saved["total"].log()
            gradients["q"].masked_fill_((lse < -88.7) & (lse > -1e3), math.nan)


class MaskGradientScaled(_EditsGradients):
    """Applies the scale to the mask's gradient too."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        if "mask" in gradients:
            gradients["mask"] *= call.scale


class RaisesForMaskGradientAlone(_EditsGradients):
    """Raises when only the mask requires a gradient."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        if "mask" in gradients and not call.q.requires_grad:
            raise RuntimeError("the log-sum-exp was not saved")


class OneKeyMissingFromDq(Tiled):
    """In bf16, leaves key 2,741 out of dQ."""

    def dq_of_block(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        if call.dtype == torch.bfloat16 and block.start <= 2741 < min(block.stop, call.keys):
            ds = ds.clone()
            ds[..., 2741 - block.start] = 0
        return super().dq_of_block(call, ds, block)


class GroupKeepsOneHead(Tiled):
    """With GQA, each query head overwrites the dK and dV of the one before."""

    def per_kv_head(self, call: Call, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient.to(call.dtype), 1, (call.k.shape[1], -1))[:, :, -1]


class DeltaOfFirstFeatures(Tiled):
    """Sums delta over at most 64 features."""

    def delta(self, call: Call, grad_out: Tensor) -> Tensor:
        return (grad_out * call.saved["out"])[..., :64].sum(-1, keepdim=True)


class SavesOnlyLse(Tiled):
    """Saves the log-sum-exp as one number, in which a mask of -1e9 swamps the sum."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        call.saved["peak"] = call.saved["peak"] + call.saved["total"].log()
        call.saved["total"] = torch.ones_like(call.saved["total"])
        return super().backward(call, grad_out)


class LseSavedInHalf(Tiled):
    """In fp16, saves each row's maximum in fp16 too."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        if call.dtype == torch.float16:
            call.saved["peak"] = call.saved["peak"].half().float()
        return super().backward(call, grad_out)


# dropout: these faults concern dropout's rate, scale and randomness.


class RateTooLow(Tiled):
    """Drops nine tenths as many weights as it should."""

    def keep(self, call: Call) -> Tensor:
        kept = torch.rand(call.score_shape, device=call.q.device) >= 0.9 * call.dropout
        return kept.to(call.acc_dtype) / (1 - call.dropout)


class NotRescaled(Tiled):
    """Does not divide the kept weights by 1 - p."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call).sign()


class SameForEveryHead(Tiled):
    """Leaves the head out of the random offset."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call)[:, :1].expand(call.score_shape)


class RepeatsInEachTile(Tiled):
    """Starts each tile of 64 rows at the same random offset."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call)[:, :, torch.arange(call.rows) % 64]


class NeverAdvances(Tiled):
    """Does not advance the generator, so every call drops the same weights."""

    def keep(self, call: Call) -> Tensor:
        generator = torch.Generator(call.q.device).manual_seed(torch.initial_seed())
        kept = torch.rand(call.score_shape, generator=generator, device=call.q.device) >= call.dropout
        return kept.to(call.acc_dtype) / (1 - call.dropout)


class BackwardDrawsAgain(Tiled):
    """Draws a new dropout mask in the backward."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        if call.dropout:
            call.saved["keep"] = self.keep(call)
        return super().backward(call, grad_out)
