"""Plants faults (deliberate bugs) in how a tiled kernel handles strides, masks and indices.

The harness must catch each of them. Each public class is the correct kernel, `Tiled`, with one step replaced, and its
docstring says how. `read` runs before the forward, and `store` produces the final output.
"""

import math

import torch
from torch import Tensor

from sdpa_harness.diagnose.explain import restrided
from sdpa_harness.selftest.tiled import Call, Part, Tiled

# layout: these faults make assumptions about strides and offsets.


class ValueWithKeyRowStride(Tiled):
    """Steps from one block of V to the next with K's row stride."""

    def read(self, call: Call) -> None:
        if call.keys > self.key_block and call.k.stride(2) != call.v.stride(2):
            shift = self.key_block * (call.k.stride(2) - call.v.stride(2))
            later = restrided(call.v[:, :, self.key_block :], {}, shift)
            call.v = torch.cat([call.v[:, :, : self.key_block], later], dim=2)


class LastStrideTakenAsOne(Tiled):
    """Reads K's features as if they were adjacent."""

    def read(self, call: Call) -> None:
        if call.k.stride(3) != 1:
            call.k = restrided(call.k, {3: 1})


class BatchStrideFromShape(Tiled):
    """Computes V's batch stride from its shape, so only the first batch item is right."""

    def read(self, call: Call) -> None:
        if call.v.stride(0) != call.v[0].numel():
            call.v = restrided(call.v, {0: call.v[0].numel()})


class PointerRoundedDown(Tiled):
    """Rounds Q's address down to 16 bytes."""

    def read(self, call: Call) -> None:
        if misalignment := call.q.data_ptr() % 16:
            call.q = restrided(call.q, {}, -misalignment // call.q.element_size())


class ZeroStrideTakenAsDense(Tiled):
    """Treats a head stride of 0 in K as "not given"."""

    def read(self, call: Call) -> None:
        if call.k.stride(1) == 0:
            call.k = restrided(call.k, {1: call.k[0, 0].numel()})


class GradOutTakenAsContiguous(Tiled):
    """Reads grad_out with the strides of a contiguous output."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        return super().backward(call, restrided(grad_out, dict(enumerate(call.saved["out"].stride()))))


class MaskRowStrideFromShape(Tiled):
    """Uses a mask's width as its row stride."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.stride(-2) > call.mask.shape[-1]:
            call.mask = restrided(call.mask, {call.mask.dim() - 2: call.mask.shape[-1]})


class OutputWithQueryHeadDim(Tiled):
    """Gives the output Q's head dim."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return torch.nn.functional.pad(out, (0, call.q.shape[3] - out.shape[3])).to(call.dtype)


class ReadsPastTheLastValue(Tiled):
    """Loads one row of V too many, and multiplies it by a weight of 0."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.keys % self.key_block:
            out = out + 0 * self.per_query_head(call, restrided(call.v[:, :, -1:], {}, call.v.stride(2)))
        return out.to(call.dtype)


# masks: these faults misread masks and causality.


class _EditsBias(Tiled):
    """Lets a subclass edit the mask, after it has become an additive bias of the scores' shape."""

    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        return None if bias is None else self.edit(call, bias.clone())

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias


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


class Fp32MaskReadAsHalf(Tiled):
    """Reads a float32 mask's bytes in Q's dtype."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.dtype == torch.float32 and call.q.element_size() == 2:
            call.mask = call.mask.contiguous().view(call.dtype)[..., : call.mask.shape[-1]]


class EmptyRowsGiveNan(Tiled):
    """Divides by the sum of a row with no visible key."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        return out / total


class HiddenFirstBlockGivesNan(Tiled):
    """Subtracts -inf from -inf when a row's whole first block is hidden and later ones are not."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if "bias" in call.saved:
            hidden = call.saved["bias"] == -math.inf
            out = out.masked_fill(hidden[..., : self.key_block].all(-1, True) & ~hidden.all(-1, True), math.nan)
        return out.to(call.dtype)


class CausalFromBottomRight(Tiled):
    """Runs the causal diagonal through the other corner."""

    def causal_offset(self, call: Call) -> int:
        return call.keys - call.rows


class CausalDroppedForOneRow(Tiled):
    """Skips the causal mask for a single query with K expanded over heads."""

    def causal_offset(self, call: Call) -> int:
        return call.keys if call.rows == 1 and call.k.stride(1) == 0 else 0


class FutureKeyInLateRows(_EditsBias):
    """From row 1024 on, a causal row sees one key too many."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.causal:
            bias[:, :, 1024:].diagonal(1025, -2, -1).zero_()
        return bias


# indexing: these faults lose or mix up keys, heads and rows, often only at some size.


class OneKeyDropped(Tiled):
    """In bf16, drops key 2,741."""

    _ADDED = -math.inf

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        if call.dtype == torch.bfloat16 and block.start <= 2741 < min(block.stop, call.keys):
            scores[..., 2741 - block.start] += self._ADDED
        return scores


class OneKeyDoubled(OneKeyDropped):
    """In bf16, counts key 2,741 twice."""

    _ADDED = math.log(2)


class LoneTailKeyDropped(Tiled):
    """Past 1,024 keys, skips a last block that holds one key."""

    def blocks(self, call: Call) -> list[slice]:
        blocks = super().blocks(call)
        return blocks[:-1] if call.keys > 1024 and call.keys % self.key_block == 1 else blocks


class TailPaddingCounted(Tiled):
    """Past 4,096 keys in bf16, one padding slot of the last block joins the softmax with a score of 0."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        if call.keys > 4096 and call.dtype == torch.bfloat16:
            peak = torch.stack([self.scores(call, block).amax(-1, keepdim=True) for block in self.blocks(call)]).amax(0)
            total = total + (-peak).exp()
        return super().normalize(call, out, total)


class KeyHeadsTiled(Tiled):
    """Pairs query head h with KV head h mod Hkv."""

    def per_query_head(self, call: Call, tensor: Tensor) -> Tensor:
        return tensor.repeat(1, call.q.shape[1] // tensor.shape[1], 1, 1)


class MaskIndexOverflows(Tiled):
    """Holds the offset into a mask in 15 bits: a 32-bit overflow, scaled down."""

    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        if bias is None or call.mask is None or call.rows * call.keys <= 2**15:
            return bias
        offsets = torch.arange(call.rows * call.keys, device=bias.device) % 2**15
        return bias.flatten(2)[..., offsets].view(bias.shape)


class GridTooSmall(Tiled):
    """Launches at most 31 heads, and says nothing of the rest: a limit of 65,535, scaled down."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        out[:, 31:] = 0
        return out.to(call.dtype)


class LateFeaturesIgnored(Tiled):
    """Leaves features past the 128th out of the scores."""

    def read(self, call: Call) -> None:
        call.q = call.q * (torch.arange(call.q.shape[3], device=call.q.device) < 128)


class SplitsAveraged(Tiled):
    """Splits the keys of a long decode step, and averages the parts without their weights."""

    def read(self, call: Call) -> None:
        self.splits = 4 if call.rows == 1 and call.keys > 2048 else 1

    def combine(self, call: Call, parts: list[Part]) -> Part:
        _, peak, total = super().combine(call, parts)
        return torch.stack([part[0] for part in parts]).mean(0), peak, total


class WholeTilesSkipTheDiagonal(Tiled):
    """Its fast path for square calls on whole tiles leaves the causal mask out of the backward."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        if call.causal and call.rows == call.keys and call.keys % 128 == 0 and call.q.is_contiguous():
            del call.saved["bias"]
        return super().backward(call, grad_out)


class GroupPaddedToAPowerOfTwo(Tiled):
    """In decode, finds a query head's KV head by the size of a group rounded up to a power of two."""

    def per_query_head(self, call: Call, tensor: Tensor) -> Tensor:
        heads = call.q.shape[1]
        if call.rows > 1:
            return super().per_query_head(call, tensor)
        return tensor[:, torch.arange(heads, device=tensor.device) >> (heads // tensor.shape[1] - 1).bit_length()]
