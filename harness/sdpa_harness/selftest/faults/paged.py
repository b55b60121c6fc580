"""Plants faults in the block tables, lengths, buffers and features of packed requests."""

import math

import torch
from torch import Tensor

from sdpa_harness.backends.packed_buffers import Batch
from sdpa_harness.selftest.paged import Flattening, Paged


class _PagedFault(Paged):
    """Each public subclass is a planted fault."""

    family = "paged"


class BlockTableIgnored(_PagedFault):
    """Takes a row's blocks to follow its first."""

    def blocks(self, batch: Batch, row: int, count: int) -> Tensor:
        blocks = super().blocks(batch, row, count)
        return blocks[0] + torch.arange(count, device=blocks.device)


class StaleLengths(_PagedFault):
    """Keeps the first step's lengths."""

    def prepare(self, batch: Batch) -> None:
        if not batch.buffers:
            super().prepare(batch)


class LengthsFromTheHost(_PagedFault):
    """Takes the host's upper bounds for the lengths."""

    def prepare(self, batch: Batch) -> None:
        self.keep(batch, "lengths", batch.kv_lens.new_tensor(batch.host_kv_lens))


class ReadsPastTheLastBlock(_PagedFault):
    """Reads one more block when the last is full, and hides only the keys that the length leaves in a block."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        return super().read(cache, batch, row, keys + (cache.dim() == 4 and keys % cache.shape[1] == 0))

    def visible(self, batch: Batch, queries: int, keys: int, columns: Tensor) -> Tensor:
        return super().visible(batch, queries, keys, columns) | (columns >= keys)


class UnusedSlotsTimesZero(_PagedFault):
    """Reads its last block whole, and gives the unused slots a weight of 0."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        return super().read(cache, batch, row, keys + (-keys % cache.shape[1] if cache.dim() == 4 else 0))


class FlatteningOffByOne(_PagedFault, Flattening):
    """Gives each token but a request's last one key too many."""

    def length(self, keys: int, later_tokens: int) -> int:
        return min(keys, keys - later_tokens + 1)


class BufferReallocated(_PagedFault):
    """Makes its metadata anew for each step."""

    def keep(self, batch: Batch, name: str, tensor: Tensor) -> None:
        batch.buffers[name] = tensor.clone()


class SplitAssumedUniform(_PagedFault):
    """Claims to replay any split, and keeps the first step's."""

    def rows(self, batch: Batch) -> list[tuple[int, slice, int]]:
        first = batch.buffers.setdefault("starts", batch.query_start.clone()).tolist()
        return [(row, slice(first[row], first[row + 1]), keys) for row, _, keys in super().rows(batch)]


class WindowOneShort(_PagedFault):
    """Counts the query's own key toward the window."""

    def visible(self, batch: Batch, queries: int, keys: int, columns: Tensor) -> Tensor:
        oldest = torch.arange(keys - queries, keys, device=columns.device)[:, None] - (batch.window or keys)
        return super().visible(batch, queries, keys, columns) & (columns != oldest)


class Fp8ScalesIgnored(_PagedFault):
    """Reads an fp8 cache as if its scales were 1."""

    def cache_scales(self, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(k_scale), torch.ones_like(v_scale)


class KeyScaleForValues(_PagedFault):
    """Scales both halves of an fp8 cache by K's scale."""

    def cache_scales(self, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor]:
        return k_scale, k_scale


class SinksScaled(_PagedFault):
    """Multiplies the sinks by the scale of the scores."""

    def sink_scores(self, sinks: Tensor, batch: Batch) -> Tensor:
        return sinks * batch.scale


class LseInBaseTwo(_PagedFault):
    """Returns the logarithm to base 2."""

    def lse(self, peak: Tensor, total: Tensor) -> Tensor:
        return super().lse(peak, total) / math.log(2)


class GradientOfOneHeadPerGroup(_PagedFault):
    """Gives K and V the gradient of their group's first head alone."""

    def per_query_head(self, tensor: Tensor, heads: int) -> Tensor:
        repeated = super().per_query_head(tensor, heads)
        is_first = torch.arange(heads, device=tensor.device) % (heads // tensor.shape[1]) == 0
        return torch.where(is_first[:, None], repeated, repeated.detach())


class BlockOffsetWraps(_PagedFault):
    """Keeps 31 bits of a block's offset in the cache."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        return super().read(cache[: 2**31 // cache.stride(0)], batch, row, keys)
