"""Plants faults that leave the forward right and make the backward wrong."""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class _GradientFault(Tiled):
    """The faults of this family leave the forward right and make the backward wrong."""

    family = "gradients"


class _EditsGradients(_GradientFault):
    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(call, grad_out)
        self.edit(call, gradients)
        return gradients

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        raise NotImplementedError


class DqTwoPercentOff(_EditsGradients):
    """In bf16, dQ is 2% too large."""

    def edit(self, call: Call, gradients: dict[str, Tensor]) -> None:
        gradients["q"] *= 1.02 if call.dtype == torch.bfloat16 else 1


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


class OneKeyMissingFromDq(_GradientFault):
    """In bf16, leaves key 2,741 out of dQ."""

    def dq_share(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        if call.dtype == torch.bfloat16 and block.start <= 2741 < min(block.stop, call.keys):
            ds = ds.clone()
            ds[..., 2741 - block.start] = 0
        return super().dq_share(call, ds, block)


class GroupKeepsOneHead(_GradientFault):
    """With GQA, each query head overwrites the dK and dV of the one before."""

    def per_kv_head(self, call: Call, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient.to(call.dtype), 1, (call.k.shape[1], -1))[:, :, -1]


class DeltaOfFirstFeatures(_GradientFault):
    """Sums delta over at most 64 features."""

    def delta(self, call: Call, grad_out: Tensor) -> Tensor:
        return (grad_out * call.saved["out"])[..., :64].sum(-1, keepdim=True)


class SavesOnlyLse(_GradientFault):
    """Saves the log-sum-exp as one number, in which a mask of -1e9 swamps the sum."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        call.saved["peak"] = call.saved["peak"] + call.saved["total"].log()
        call.saved["total"] = torch.ones_like(call.saved["total"])
        return super().backward(call, grad_out)


class LseSavedInHalf(_GradientFault):
    """Saves each row's maximum in the inputs' dtype, in fp16."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        if call.dtype == torch.float16:
            call.saved["peak"] = call.saved["peak"].half().float()
        return super().backward(call, grad_out)
