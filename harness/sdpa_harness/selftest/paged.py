"""Implements a correct kernel for packed requests (sequences of several lengths in one tensor, often with a paged KV
cache) in plain torch. Its subclasses have planted faults (deliberate bugs) that the harness must catch.
"""

import itertools
import math

import torch
from torch import Tensor

from sdpa_harness.backends.packed import Batch


class Paged:
    """A paged kernel that, like a serving engine, writes each step's metadata into buffers at fixed addresses."""

    _replays_eagerly = True  # It reads its lengths on the host, so even on a GPU it cannot run in a CUDA graph.

    def prepare(self, batch: Batch) -> None:
        batch.buffers.setdefault("lengths", torch.empty_like(batch.kv_lens)).copy_(batch.kv_lens)

    def rows(self, batch: Batch) -> list[tuple[int, slice, int]]:
        """Returns each sequence's row of the block table, its range of tokens and its number of keys."""
        spans = itertools.starmap(slice, itertools.pairwise(batch.query_start.tolist()))
        return list(zip(itertools.count(), spans, batch.buffers["lengths"].tolist()))

    def blocks(self, batch: Batch, row: int, count: int) -> Tensor:
        assert batch.block_table is not None
        return batch.block_table[row, :count]

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        if batch.key_start is not None:
            return cache[batch.key_start[row] :][:keys]
        return cache[self.blocks(batch, row, -(-keys // cache.shape[1])) % len(cache)].flatten(0, 1)[:keys]

    def visible(self, batch: Batch, queries: int, keys: int, columns: Tensor) -> Tensor:
        offsets = _key_offsets(queries, keys, columns)
        visible = (columns < keys) & ((offsets <= 0) | (not batch.causal))
        return visible if batch.window is None else visible & (offsets >= -batch.window)

    def cache_scales(self, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor]:
        return k_scale, v_scale

    def per_query_head(self, tensor: Tensor, heads: int) -> Tensor:
        return tensor.repeat_interleave(heads // tensor.shape[1], 1)

    def sink_scores(self, sinks: Tensor, batch: Batch) -> Tensor:
        return sinks

    def lse(self, peak: Tensor, total: Tensor) -> Tensor:
        return peak + total.log()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        batch: Batch,
        *,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> Tensor | None:
        acc_dtype = torch.promote_types(query.dtype, torch.float32)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        # Autograd sums the sequences' gradients in the dtype of K and V, so these are upcast first.
        key, value = (each.to(acc_dtype) if each.requires_grad else each for each in (key, value))
        for row, tokens, keys in self.rows(batch):
            q = query[tokens].to(acc_dtype)
            if not keys or not len(q):
                continue
            k, v = (self.read(cache, batch, row, keys).to(acc_dtype) for cache in (key, value))
            if k_scale is not None and v_scale is not None:
                k, v = map(torch.mul, (k, v), self.cache_scales(k_scale, v_scale))
            k, v = (self.per_query_head(each, q.shape[1]) for each in (k, v))
            scores, columns = torch.einsum("qhd,khd->hqk", q, k) * batch.scale, torch.arange(len(k), device=k.device)
            scores = batch.softcap * (scores / batch.softcap).tanh() if batch.softcap else scores
            if alibi_slopes is not None:
                scores = scores - alibi_slopes[:, None, None] * _key_offsets(len(q), keys, columns).abs()
            scores = scores.masked_fill(~self.visible(batch, len(q), keys, columns), -math.inf)
            if sinks is not None:
                scores = torch.cat([scores, self.sink_scores(sinks, batch)[:, None, None].expand(-1, len(q), 1)], -1)
            peak = scores.detach().amax(-1)
            weights = (scores - peak[..., None]).exp()
            # Only the forward rounds the weights, or autograd would round their gradients before terms cancel.
            rounded = weights + (weights.to(query.dtype) - weights).detach()
            out[tokens] = torch.einsum("hqk,khd->qhd", rounded[..., : len(k)], v) / weights.sum(-1).T[..., None]
            lse[tokens] = self.lse(peak, weights.detach().sum(-1)).T
        return lse if return_lse else None


def _key_offsets(queries: int, keys: int, columns: Tensor) -> Tensor:
    """Returns how far each key lies after each query's position. The last query lies at the last key."""
    return columns - torch.arange(keys - queries, keys, device=columns.device)[:, None]


class Flattening(Paged):
    """A correct variant that runs each token of a causal request as a sequence of its own."""

    def rows(self, batch: Batch) -> list[tuple[int, slice, int]]:
        if not batch.causal:
            return super().rows(batch)
        return [
            (row, slice(token, token + 1), self.length(keys, tokens.stop - 1 - token))
            for row, tokens, keys in super().rows(batch)
            for token in range(tokens.start, tokens.stop)
            if keys
        ]

    def length(self, keys: int, later_tokens: int) -> int:
        return keys - later_tokens


# Each class from here on is a planted fault.


class BlockTableIgnored(Paged):
    """Takes a row's blocks to follow its first."""

    def blocks(self, batch: Batch, row: int, count: int) -> Tensor:
        blocks = super().blocks(batch, row, count)
        return blocks[0] + torch.arange(count, device=blocks.device)


class StaleLengths(Paged):
    """Keeps the first step's lengths."""

    def prepare(self, batch: Batch) -> None:
        if not batch.buffers:
            super().prepare(batch)


class LengthsFromTheHost(Paged):
    """Takes the host's upper bounds for the lengths."""

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        batch.buffers["lengths"].copy_(torch.tensor(batch.host_kv_lens))


class ReadsPastTheLastBlock(Paged):
    """Reads one more block when the last is full, and hides only the keys that the length leaves in a block."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        is_full = batch.block_table is not None and keys % cache.shape[1] == 0
        return super().read(cache, batch, row, keys + 1 if is_full else keys)

    def visible(self, batch: Batch, queries: int, keys: int, columns: Tensor) -> Tensor:
        return super().visible(batch, queries, keys, columns) | (columns >= keys)


class UnusedSlotsTimesZero(Paged):
    """Reads its last block whole, and gives the unused slots a weight of 0."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        return super().read(cache, batch, row, keys + (-keys % cache.shape[1] if cache.dim() == 4 else 0))


class FlatteningOffByOne(Flattening):
    """Gives each token but a request's last one key too many."""

    def length(self, keys: int, later_tokens: int) -> int:
        return min(keys, keys - later_tokens + 1)


class BufferReallocated(Paged):
    """Makes its metadata anew for each step."""

    def prepare(self, batch: Batch) -> None:
        batch.buffers["lengths"] = batch.kv_lens.clone()


class SplitAssumedUniform(Paged):
    """Claims to replay any split, and keeps the first step's."""

    def rows(self, batch: Batch) -> list[tuple[int, slice, int]]:
        first = batch.buffers.setdefault("starts", batch.query_start.clone()).tolist()
        return [(row, slice(first[row], first[row + 1]), keys) for row, _, keys in super().rows(batch)]


class WindowOneShort(Paged):
    """Counts the query's own key toward the window."""

    def visible(self, batch: Batch, queries: int, keys: int, columns: Tensor) -> Tensor:
        is_oldest = _key_offsets(queries, keys, columns) == -(batch.window or keys)
        return super().visible(batch, queries, keys, columns) & ~is_oldest


class Fp8ScalesIgnored(Paged):
    """Reads an fp8 cache as if its scales were 1."""

    def cache_scales(self, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(k_scale), torch.ones_like(v_scale)


class KeyScaleForValues(Paged):
    """Scales both halves of an fp8 cache by K's scale."""

    def cache_scales(self, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor]:
        return k_scale, k_scale


class SinksScaled(Paged):
    """Multiplies the sinks by the scale of the scores."""

    def sink_scores(self, sinks: Tensor, batch: Batch) -> Tensor:
        return sinks * batch.scale


class LseInBaseTwo(Paged):
    """Returns the logarithm to base 2."""

    def lse(self, peak: Tensor, total: Tensor) -> Tensor:
        return super().lse(peak, total) / math.log(2)


class GradientOfOneHeadPerGroup(Paged):
    """Gives K and V the gradient of their group's first head alone."""

    def per_query_head(self, tensor: Tensor, heads: int) -> Tensor:
        repeated = super().per_query_head(tensor, heads)
        is_first = torch.arange(heads, device=tensor.device) % (heads // tensor.shape[1]) == 0
        return torch.where(is_first[:, None], repeated, repeated.detach())


class BlockStrideFromShape(Paged):
    """Takes each block to start where the one before it ends."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        if batch.block_table is not None and cache.stride(1) > cache.stride(2):
            cache = cache.as_strided(cache.shape, (cache.shape[1] * cache.stride(1), *cache.stride()[1:]))
        return super().read(cache, batch, row, keys)


class BlockOffsetWraps(Paged):
    """Keeps 31 bits of a block's offset in the cache."""

    def read(self, cache: Tensor, batch: Batch, row: int, keys: int) -> Tensor:
        return super().read(cache[: 2**31 // cache.stride(0)], batch, row, keys)
