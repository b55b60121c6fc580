"""Plants faults in where the tiled kernel reads and writes: strides, masks, indices, and state between calls.

Each public class is the correct kernel with one step replaced, and its docstring says how.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Part, Tiled


def restrided(tensor: Tensor, strides: dict[int, int], shift: int = 0) -> Tensor:
    """Returns what a kernel reads with those strides. Unlike a real read, it wraps around at the buffer's end."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    address = torch.tensor(tensor.storage_offset() + shift, device=tensor.device)
    for dim, size in enumerate(tensor.shape):
        address = address[..., None] + strides.get(dim, tensor.stride(dim)) * torch.arange(size, device=tensor.device)
    return memory[address % len(memory)]


class _LayoutFault(Tiled):
    """The faults of this family take strides and offsets for granted."""

    family = "layout"


class ValueWithKeyRowStride(_LayoutFault):
    """Steps from one block of V to the next with K's row stride."""

    def read(self, call: Call) -> None:
        if call.keys > self.key_block and call.k.stride(2) != call.v.stride(2):
            shift = self.key_block * (call.k.stride(2) - call.v.stride(2))
            later = restrided(call.v[:, :, self.key_block :], {}, shift)
            call.v = torch.cat([call.v[:, :, : self.key_block], later], dim=2)


class LastStrideTakenAsOne(_LayoutFault):
    """Reads K's features as if they were adjacent."""

    def read(self, call: Call) -> None:
        if call.k.stride(3) != 1:
            call.k = restrided(call.k, {3: 1})


class BatchStrideFromShape(_LayoutFault):
    """Computes V's batch stride from its shape, so only the first batch item is right."""

    def read(self, call: Call) -> None:
        if call.v.stride(0) != call.v[0].numel():
            call.v = restrided(call.v, {0: call.v[0].numel()})


class PointerRoundedDown(_LayoutFault):
    """Rounds Q's address down to 16 bytes."""

    def read(self, call: Call) -> None:
        if misalignment := call.q.data_ptr() % 16:
            call.q = restrided(call.q, {}, -misalignment // call.q.element_size())


class ZeroStrideTakenAsDense(_LayoutFault):
    """Takes a head stride of 0 in K for "not given"."""

    def read(self, call: Call) -> None:
        if call.k.stride(1) == 0:
            call.k = restrided(call.k, {1: call.k[0, 0].numel()})


class GradOutTakenAsContiguous(_LayoutFault):
    """Reads grad_out with the strides of a contiguous output."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        return super().backward(call, restrided(grad_out, dict(enumerate(call.saved["out"].stride()))))


class MaskRowStrideFromShape(_LayoutFault):
    """Takes a mask's width for its row stride."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.stride(-2) > call.mask.shape[-1]:
            call.mask = restrided(call.mask, {call.mask.dim() - 2: call.mask.shape[-1]})


class OutputWithQueryHeadDim(_LayoutFault):
    """Gives the output Q's head dim."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return torch.nn.functional.pad(out, (0, call.q.shape[3] - out.shape[3])).to(call.dtype)


class ReadsPastTheLastValue(_LayoutFault):
    """Loads one row of V too many, and multiplies it by a weight of 0."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.keys % self.key_block:
            out = out + 0 * self.per_query_head(call, restrided(call.v[:, :, -1:], {}, call.v.stride(2)))
        return out.to(call.dtype)


class _MaskFault(Tiled):
    """The faults of this family misread masks and causality."""

    family = "masks"

    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        return None if bias is None else self.edit(call, bias.clone())

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias


class QueryBroadcastIgnored(_MaskFault):
    """Applies a mask whose query dim is 1 to the first row alone."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.mask is not None and call.mask.shape[-2] == 1:
            bias[:, :, 1:] = 0
        return bias


class KeyBroadcastIgnored(_MaskFault):
    """Applies a mask whose key dim is 1 to the first key alone."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.mask is not None and call.mask.shape[-1] == 1:
            bias[..., 1:] = 0
        return bias


class FirstItemsMaskForAll(_MaskFault):
    """Gives every batch item the first one's mask, when heads share it."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        shared = call.mask is not None and call.mask.dim() == 4 and call.mask.shape[1] == 1
        return bias[:1].expand_as(bias) if shared else bias


class MaskOfKeyHead(_MaskFault):
    """With GQA, indexes a per-head mask by the KV head."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return self.per_query_head(call, bias[:, : call.k.shape[1]])


class BoolAddedAsNumbers(_MaskFault):
    """Adds a bool mask to the scores as 0 and 1."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias.exp() if call.mask is not None and call.mask.dtype == torch.bool else bias


class PaddingAssumedOnTheRight(_MaskFault):
    """Turns a key mask into a length."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        is_key_mask = call.mask is not None and call.mask.dtype == torch.bool and call.mask.shape[-2] == 1
        return bias.sort(descending=True).values if is_key_mask else bias


class FiniteFillForHiddenKeys(_MaskFault):
    """Hides keys from causal rows with -30, so that they leak a little."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        return bias.clamp(min=-30) if call.causal and call.dtype == torch.bfloat16 else bias


class BiasScaledWithTheLogits(_MaskFault):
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


class FutureKeyInLateRows(_MaskFault):
    """From row 1024 on, a causal row sees one key too many."""

    def edit(self, call: Call, bias: Tensor) -> Tensor:
        if call.causal:
            bias[:, :, 1024:].diagonal(1025, -2, -1).zero_()
        return bias


class _IndexingFault(Tiled):
    """The faults of this family lose or mix up keys, heads and rows, often only at some size."""

    family = "indexing"


class _OneKeyOfThousands(_IndexingFault):
    """Touches key 2,741 alone, in bf16 alone."""

    _KEY = 2741
    _ADDED: float

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        if call.dtype == torch.bfloat16 and block.start <= self._KEY < min(block.stop, call.keys):
            scores[..., self._KEY - block.start] += self._ADDED
        return scores


class OneKeyDropped(_OneKeyOfThousands):
    """In bf16, drops key 2,741."""

    _ADDED = -math.inf


class OneKeyDoubled(_OneKeyOfThousands):
    """In bf16, counts key 2,741 twice."""

    _ADDED = math.log(2)


class LoneTailKeyDropped(_IndexingFault):
    """Past 1,024 keys, skips a last block that holds one key."""

    def blocks(self, call: Call) -> list[slice]:
        blocks = super().blocks(call)
        return blocks[:-1] if call.keys > 1024 and call.keys % self.key_block == 1 else blocks


class TailPaddingCounted(_IndexingFault):
    """Past 4,096 keys in bf16, one padding slot of the last block joins the softmax with a score of 0."""

    def normalize(self, call: Call, out: Tensor, total: Tensor) -> Tensor:
        if call.keys > 4096 and call.dtype == torch.bfloat16:
            peak = torch.stack([self.scores(call, block).amax(-1, keepdim=True) for block in self.blocks(call)]).amax(0)
            total = total + (-peak).exp()
        return super().normalize(call, out, total)


class KeyHeadsTiled(_IndexingFault):
    """Pairs query head h with KV head h mod Hkv."""

    def per_query_head(self, call: Call, tensor: Tensor) -> Tensor:
        return tensor.repeat(1, call.q.shape[1] // tensor.shape[1], 1, 1)


class MaskIndexOverflows(_IndexingFault):
    """Holds the offset into a mask in 15 bits: a 32-bit overflow, scaled down."""

    def bias(self, call: Call) -> Tensor | None:
        bias = super().bias(call)
        if bias is None or call.mask is None or call.rows * call.keys <= 2**15:
            return bias
        offsets = torch.arange(call.rows * call.keys, device=bias.device) % 2**15
        return bias.flatten(2)[..., offsets].view(bias.shape)


class GridTooSmall(_IndexingFault):
    """Launches at most 31 heads, and says nothing of the rest: a limit of 65,535, scaled down."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        out[:, 31:] = 0
        return out.to(call.dtype)


class LateFeaturesIgnored(_IndexingFault):
    """Leaves features past the 128th out of the scores."""

    def read(self, call: Call) -> None:
        call.q = call.q * (torch.arange(call.q.shape[3], device=call.q.device) < 128)


class SplitsAveraged(_IndexingFault):
    """Splits the keys of a long decode step, and averages the parts without their weights."""

    def read(self, call: Call) -> None:
        self.splits = 4 if call.rows == 1 and call.keys > 2048 else 1

    def combine(self, call: Call, parts: list[Part]) -> Part:
        _, peak, total = super().combine(call, parts)
        return torch.stack([part[0] for part in parts]).mean(0), peak, total


class _StateFault(Tiled):
    """The faults of this family involve memory, caches and the process."""

    family = "state"

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._plans: dict[object, Any] = {}

    def cached(self, call: Call, now: Any, *key: object) -> Any:
        """Returns the value that the first call of these shapes gave as `now`."""
        return self._plans.setdefault((call.q.shape, call.k.shape, call.v.shape, *key), now)


class PlanIgnoresStrides(_StateFault):
    """Caches V's strides by shape."""

    def read(self, call: Call) -> None:
        if (strides := self.cached(call, call.v.stride())) != call.v.stride():
            call.v = restrided(call.v, dict(enumerate(strides)))


class PlanIgnoresScale(_StateFault):
    """Caches the scale by shape."""

    def read(self, call: Call) -> None:
        call.scale = self.cached(call, call.scale)


class PlanIgnoresDtype(_StateFault):
    """Caches by shape and element size whether V is fp16 or bf16."""

    def read(self, call: Call) -> None:
        call.v = call.v.view(self.cached(call, call.dtype, call.v.element_size()))


class OutputBufferReused(_StateFault):
    """Returns the same buffer for every call of one shape."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        buffer: Tensor = self.cached(call, out.to(call.dtype), call.dtype)
        return buffer.copy_(out).detach()


class StatisticsSharedByCalls(_StateFault):
    """Keeps the rows' maxima for the backward in one workspace for each shape."""

    def forward(self, call: Call) -> Tensor:
        out = super().forward(call)
        call.saved["peak"] = self.cached(call, call.saved["peak"], call.dtype).copy_(call.saved["peak"])
        return out


class ForwardVaries(_StateFault):
    """Walks the blocks in another order on every other call."""

    def read(self, call: Call) -> None:
        self.reverse = not self.reverse


class EmptyRowsUnwritten(_StateFault):
    """Skips the store for rows with no visible key, into memory that happens to be zero."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        stale = torch.empty_like(out)
        return torch.where((out == 0).all(-1, keepdim=True), stale * 0, out).to(call.dtype)


class ScalesQueryInPlace(_StateFault):
    """Leaves its scale in the caller's Q."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.q.is_contiguous() and not call.q.requires_grad:
            call.q.mul_(call.scale)
        return out.to(call.dtype)


class WritesPastTheKeys(_StateFault):
    """Zeroes the element after K's last."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.k.is_contiguous():
            call.k.detach().as_strided((1,), (1,), call.k.storage_offset() + call.k.numel()).zero_()
        return out.to(call.dtype)


class LengthsNotCompared(_StateFault):
    """Cuts K and V to the shorter of the two."""

    def validate(self, call: Call) -> None:
        keys = min(call.keys, call.v.shape[2])
        call.k, call.v = call.k[:, :, :keys], call.v[:, :, :keys]
        super().validate(call)


class CrashesOnMisalignedKeys(_StateFault):
    """Ends the process when K is not aligned to 16 bytes."""

    def read(self, call: Call) -> None:
        if call.k.data_ptr() % 16:
            os.abort()
