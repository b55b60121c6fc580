"""Kernels that answer wrongly in the way of a report, where no planted fault does."""

import math

import torch

from sdpa_harness.selftest.addressing_faults import restrided
from sdpa_harness.selftest.tiled import LOG2_E, Tiled


def heads_share_keys(call):
    return call.k.stride(1) == call.v.stride(1) == 0


def rest_of_last_tile(tensor, tile):
    """Returns the rows that lie in memory between a tensor's end and the end of its last tile."""
    rows = tensor.shape[2]
    return restrided(tensor[:, :, :1].expand(-1, -1, -rows % tile, -1), {2: tensor.stride(2)}, rows * tensor.stride(2))


class StridesOfBshdAssumed(Tiled):
    """At head dim 256, computes the strides of dense (B, S, H, D) tensors from the shapes."""

    def read(self, call):
        if call.q.shape[3] == 256:
            for name in "qkv":
                _, heads, rows, features = getattr(call, name).shape
                strides = {0: rows * heads * features, 1: features, 2: heads * features}
                setattr(call, name, restrided(getattr(call, name), strides))


class BatchOffsetsMissing(Tiled):
    """Gives every batch item the first one's K and V."""

    def read(self, call):
        call.k, call.v = restrided(call.k, {0: 0}), restrided(call.v, {0: 0})


class KeyOffsetsScaledByQueryHeads(Tiled):
    """Finds a batch item's K and V as if they had as many heads as Q."""

    def read(self, call):
        group = call.q.shape[1] // call.k.shape[1]
        call.k, call.v = (restrided(tensor, {0: group * tensor.stride(0)}) for tensor in (call.k, call.v))


class RowStrideRoundedDown(Tiled):
    """Counts V's row stride in whole vectors of 16 bytes."""

    def read(self, call):
        vector = 16 // call.v.element_size()
        call.v = restrided(call.v, {2: call.v.stride(2) // vector * vector})


class PlanIgnoresAlignment(Tiled):
    """Rounds K's address down to 16 bytes if the first call of its shape was aligned."""

    def __init__(self, **fields):
        super().__init__(**fields)
        self._was_aligned = {}

    def read(self, call):
        misalignment = call.k.data_ptr() % 16
        if self._was_aligned.setdefault(call.k.shape, not misalignment):
            call.k = restrided(call.k, {}, -misalignment // call.k.element_size())


class PermutationTakenForTranspose(Tiled):
    """With a batch of 1, takes a (B, S, H, D) buffer for K itself when the shapes allow it."""

    def read(self, call):
        if len(call.k) == 1 and call.k.shape[1] == call.keys and call.k.transpose(1, 2).is_contiguous():
            call.k = call.k.transpose(1, 2)


class MaximumReadsPastTheKeys(Tiled):
    """Scores keys in vectors of 16, and lets the unused half of the last one into the maximum."""

    def initial_row_max(self, call):
        if call.keys % 16 == 8:
            return float((call.scale * call.q @ rest_of_last_tile(call.k, 16).mT).amax())
        return -math.inf


class MaskStepsByRowsOverHeads(Tiled):
    """Treats the heads of one query on shared K and V as rows, and keeps the mask's row stride for them."""

    def read(self, call):
        if call.mask is not None and call.rows == 1 and heads_share_keys(call):
            call.mask = restrided(call.mask.expand(call.score_shape), {1: call.mask.stride(-2)})


class MaskBatchStrideCountsHeads(Tiled):
    """Steps through a mask's batch as if it had a plane for each head."""

    def read(self, call):
        if call.mask is not None and call.mask.dim() == 4:
            call.mask = restrided(call.mask, {0: math.prod(call.score_shape[1:])})


class MaskIndexedByFlatHead(Tiled):
    """In short calls without gradients, finds a mask's plane from item * heads + head and the head stride alone."""

    def read(self, call):
        if call.mask is not None and call.rows <= 8 and call.q.shape[3] == 64 and not call.q.requires_grad:
            mask = call.mask.expand(call.score_shape)
            call.mask = restrided(mask, {0: mask.shape[1] * mask.stride(1)})


class MaskColumnInSixteenBits(Tiled):
    """Holds a mask's column in a signed 16-bit integer."""

    def read(self, call):
        if call.mask is not None and call.keys > 2**15:
            call.mask = torch.cat([call.mask[..., : 2**15], restrided(call.mask[..., 2**15 :], {}, -(2**16))], -1)


class MaskKeyStrideTakenAsOne(Tiled):
    """Reads adjacent elements of a mask whose key dim is 1."""

    def read(self, call):
        if call.mask is not None:
            call.mask = restrided(call.mask.expand(call.score_shape), {3: 1})


class MaskIgnored(Tiled):
    def read(self, call):
        call.mask = None


class MaskCutToTheKeys(Tiled):
    def read(self, call):
        if call.mask is not None:
            call.mask = call.mask[..., : call.keys]


class MaskTakenWithCausal(Tiled):
    """Applies both, and should refuse them."""

    def validate(self, call):
        if call.causal and call.mask is not None:
            call.mask, call.causal = call.mask.expand(call.score_shape).tril(), False


class _FalseFilledWithLowestHalf(Tiled):
    """Hides a key by adding -65504. A subclass keeps one of the two consequences, so that each must show."""

    is_in_empty_rows: bool

    def bias(self, call):
        bias = super().bias(call)
        if call.mask is None or call.mask.dtype != torch.bool:
            return bias
        return torch.where(call.mask.any(-1, keepdim=True) != self.is_in_empty_rows, bias.clamp(min=-65504), bias)


class FiniteFillLeaksKeys(_FalseFilledWithLowestHalf):
    is_in_empty_rows = False


class FiniteFillRevivesEmptyRows(_FalseFilledWithLowestHalf):
    is_in_empty_rows = True


class LowestBiasOverflows(Tiled):
    """Multiplies the bias by log2(e) in float32, where its lowest value overflows, and divides by a sum of 0."""

    def read(self, call):
        self.exp2 = True

    def normalize(self, call, out, total):
        return out / total


class StaleKeysOfLastTileLeak(Tiled):
    """Gives a small weight to the hidden keys of the tile in which a sequence ends."""

    def scores(self, call, block):
        scores = super().scores(call, block)
        if call.mask is None:
            return scores
        visible = call.mask[..., block]
        faint = call.scale * call.saved["q"] @ call.saved["k"][:, :, block].mT - 8
        return torch.where(~visible & visible.any(-1, keepdim=True), faint, scores)


class LoneLastRowSeesItsWholeTile(Tiled):
    """Drops the causal mask for a tile of one row on shared K and V, and bounds its keys by a full tile of rows."""

    def bias(self, call):
        bias = super().bias(call)
        if call.causal and call.rows % self.key_block == 1 and heads_share_keys(call):
            bias = bias.clone()
            bias[:, :, -1, : call.rows - 1 + self.key_block] = 0
        return bias


class CausalInEveryFourthRow(Tiled):
    """In half precision, masks only the first of each four rows."""

    def bias(self, call):
        bias = super().bias(call)
        if call.causal and call.q.element_size() == 2:
            return bias.masked_fill(torch.arange(call.rows)[:, None] % 4 != 0, 0)
        return bias


class LastTilePaddedWithZeros(Tiled):
    """Fills the last tile with keys and values of 0, and does not hide them."""

    def read(self, call):
        padding = (0, 0, 0, -call.keys % self.key_block)
        call.k, call.v = (torch.nn.functional.pad(tensor, padding) for tensor in (call.k, call.v))


class StuckAtHeadDim512(Tiled):
    """The report gives the trigger and the symptom, but no cause."""

    def store(self, call, out):
        return super().store(call, out.fill_(512) if call.q.shape[3] == 512 else out)


class MaximumRoundedApart(Tiled):
    """Rounds the scaled maximum, and subtracts it in a fused multiply-add that does not round the scaled scores."""

    def forward(self, call):
        products, factor = call.q.float() @ call.k.float().mT, torch.tensor(call.scale * LOG2_E)
        weights = (products.double() * factor.double() - products.amax(-1, keepdim=True) * factor).float().exp2()
        return (weights @ call.v.float() / weights.sum(-1, keepdim=True)).to(call.dtype)


class SavedOutputWithGradOutStrides(Tiled):
    def delta(self, call, grad_out):
        return (grad_out * restrided(call.saved["out"], self._strides)).sum(-1, keepdim=True)

    def backward(self, call, grad_out):
        self._strides = dict(enumerate(grad_out.stride()))
        return super().backward(call, grad_out)


class BackwardSwapsHeadsAndRows(Tiled):
    """Transposes grad_out once too often, which the shapes hide when they are equal."""

    def backward(self, call, grad_out):
        return super().backward(call, grad_out.transpose(1, 2) if call.q.shape[1] == call.rows else grad_out)


class BackwardReadsUnusedRows(Tiled):
    """Adds the rows behind grad_out's last to dV, with a weight of 0."""

    def backward(self, call, grad_out):
        gradients = super().backward(call, grad_out)
        gradients["v"] += 0 * rest_of_last_tile(grad_out, self.key_block).sum(2, keepdim=True)
        return gradients


class BiasGradientStoredInHalf(Tiled):
    """Writes the gradient of a float32 bias in Q's dtype."""

    def backward(self, call, grad_out):
        gradients = super().backward(call, grad_out)
        if "mask" in gradients:
            written = gradients["mask"].to(call.dtype).flatten()
            gradients["mask"] = torch.zeros(call.mask.shape, dtype=call.mask.dtype)
            gradients["mask"].view(call.dtype).view(-1)[: len(written)] = written
        return gradients


class DkLaidOutAsInFirstCall(Tiled):
    """Caches the length of dK's heads by K's strides."""

    def __init__(self, **fields):
        super().__init__(**fields)
        self._keys = {}

    def backward(self, call, grad_out):
        gradients, planned = super().backward(call, grad_out), self._keys.setdefault(call.k.stride(), call.keys)
        written = torch.nn.functional.pad(gradients["k"], (0, 0, 0, planned - call.keys))
        return gradients | {"k": written.flatten()[: call.k.numel()].view(call.k.shape)}


class DvStoredInChunksOfDk(Tiled):
    """In half precision, stores each half of dV's features in whole chunks of a width that was chosen for dK."""

    def backward(self, call, grad_out):
        gradients = super().backward(call, grad_out)
        if call.q.element_size() == 2 and call.q.shape[3] >= 128:
            half, chunk = call.v.shape[3] // 2, math.gcd(32, call.q.shape[3] // 2)
            gradients["v"][..., torch.arange(2 * half) % half >= half // chunk * chunk] = 0
        return gradients


class LseOfOneHeadInEachGroup(Tiled):
    """For one query, saves the statistics of only the first head of each group."""

    def backward(self, call, grad_out):
        if call.rows == 1:
            unwritten = torch.arange(call.q.shape[1]) % (call.q.shape[1] // call.k.shape[1]) != 0
            call.saved["peak"][:, unwritten], call.saved["total"][:, unwritten] = 0, 1
        return super().backward(call, grad_out)


class NanInSavedLse(Tiled):
    """One compiled variant saves NaN for two adjacent rows, and its output is right."""

    def backward(self, call, grad_out):
        if call.dtype == torch.float32 and call.q.shape[3] == 80 and call.causal:
            call.saved["peak"][-1, -1, -2:] = math.nan
        return super().backward(call, grad_out)
