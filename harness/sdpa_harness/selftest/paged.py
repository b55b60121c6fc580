"""Implements a correct kernel for packed requests, in plain torch."""

import itertools
import math

import torch
from torch import Tensor

from sdpa_harness.backends.packed_buffers import Batch


class Paged:
    """A paged kernel that, like an engine, prepares its own metadata for each step in buffers that never move."""

    _replays_eagerly = True  # This holds on a GPU too, since it reads its lengths on the host.

    def prepare(self, batch: Batch) -> None:
        self.keep(batch, "lengths", batch.kv_lens)

    def keep(self, batch: Batch, name: str, tensor: Tensor) -> None:
        batch.buffers.setdefault(name, torch.empty_like(tensor)).copy_(tensor)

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
        ahead = columns - torch.arange(keys - queries, keys, device=columns.device)[:, None]
        visible = (columns < keys) & ((ahead <= 0) | (not batch.causal))
        return visible if batch.window is None else visible & (ahead >= -batch.window)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Batch) -> None:
        work = torch.promote_types(query.dtype, torch.float32)
        for row, tokens, keys in self.rows(batch):
            if not keys or not len(q := query[tokens].to(work)):
                continue
            k, v = (self.read(cache, batch, row, keys).to(work) for cache in (key, value))
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, k) * batch.scale
            scores = batch.softcap * (scores / batch.softcap).tanh() if batch.softcap else scores
            visible = self.visible(batch, len(q), keys, torch.arange(len(k), device=k.device))
            scores = scores.masked_fill(~visible, -math.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            total = torch.einsum("hqk,khd->qhd", weights.to(query.dtype).to(work), v)
            out[tokens] = total / weights.sum(-1).T[..., None]


class Flattening(Paged):
    """Runs each causal request as rows of one token."""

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
