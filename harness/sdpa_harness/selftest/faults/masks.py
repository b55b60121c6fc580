"""Plants faults that misread masks and causality."""

import math

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class _MaskFault(Tiled):
    """The faults of this family misread masks and causality."""

    family = "masks"


class _EditsBias(_MaskFault):
    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        return None if bias is None else self.edit(call, bias.clone())

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        raise NotImplementedError


class QueryBroadcastIgnored(_EditsBias):
    """Applies a mask whose query dim is 1 to the first row alone."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.mask is not None and call.mask.shape[-2] == 1:
            bias[:, :, 1:] = 0
        return bias


class KeyBroadcastIgnored(_EditsBias):
    """Applies a mask whose key dim is 1 to the first key alone."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.mask is not None and call.mask.shape[-1] == 1:
            bias[..., 1:] = 0
        return bias


class FirstItemsMaskForAll(_EditsBias):
    """Gives every batch item the first one's mask, when heads share it."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        shared = call.mask is not None and call.mask.dim() == 4 and call.mask.shape[1] == 1
        return bias[:1].expand_as(bias) if shared else bias


class MaskOfKeyHead(_EditsBias):
    """With GQA, indexes a per-head mask by the KV head."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return self.per_query_head(call, bias[:, : call.k.shape[1]])


class BoolAddedAsNumbers(_EditsBias):
    """Adds a bool mask to the scores as 0 and 1."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias.exp() if call.mask is not None and call.mask.dtype == torch.bool else bias


class PaddingAssumedOnTheRight(_EditsBias):
    """Turns a key mask into a length."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        is_key_mask = call.mask is not None and call.mask.dtype == torch.bool and call.mask.shape[-2] == 1
        return bias.sort(descending=True).values if is_key_mask else bias


class FiniteFillForHiddenKeys(_EditsBias):
    """Hides keys from causal rows with -30, so that they leak a little."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias.clamp(min=-30) if call.causal and call.dtype == torch.bfloat16 else bias


class BiasScaledWithTheLogits(_EditsBias):
    """Adds the bias before the scale."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return torch.where(bias > -100, bias * call.scale, bias)


class Fp32MaskReadAsHalf(_MaskFault):
    """Reads a float32 mask's bytes in Q's dtype."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.dtype == torch.float32 and call.q.element_size() == 2:
            call.mask = call.mask.contiguous().view(call.dtype)[..., : call.mask.shape[-1]]


class EmptyRowsGiveNan(_MaskFault):
    """Divides by the sum of a row with no visible key."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        return out / total


class HiddenFirstBlockGivesNan(_MaskFault):
    """Subtracts -inf from -inf when a row's whole first block is hidden and later ones are not."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if "bias" in call.saved:
            hidden = call.saved["bias"] == -math.inf
            out = out.masked_fill(hidden[..., : self.key_block].all(-1, True) & ~hidden.all(-1, True), math.nan)
        return out.to(call.dtype)


class CausalFromBottomRight(_MaskFault):
    """Runs the causal diagonal through the other corner."""

    def causal_offset(self, call: Call) -> int:
        return call.keys - call.rows


class CausalDroppedForOneRow(_MaskFault):
    """Skips the causal mask for a single query with K expanded over heads."""

    def causal_offset(self, call: Call) -> int:
        return call.keys if call.rows == 1 and call.k.stride(1) == 0 else 0


class FutureKeyInLateRows(_EditsBias):
    """From row 1024 on, a causal row sees one key too many."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.causal:
            bias[:, :, 1024:].diagonal(1025, -2, -1).zero_()
        return bias
