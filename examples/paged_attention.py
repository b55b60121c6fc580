"""A kernel for packed requests: `sdpa-harness run --suite decode --backend paged_attention:attention`."""

import torch

import sdpa_harness


@sdpa_harness.packed()
def attention(query, key, value, out, batch):
    if batch.block_table is None or batch.max_queries > 1 or batch.window is not None or batch.softcap:
        raise NotImplementedError("it only decodes, from a paged cache")
    for row, keys in enumerate(batch.kv_lens.tolist()):
        token = batch.query_start[row]
        if keys and batch.query_start[row + 1] > token:
            k, v = (cache[batch.block_table[row]].flatten(0, 1)[:keys].float() for cache in (key, value))
            q = query[token].float().unflatten(0, (k.shape[1], -1))
            weights = (torch.einsum("hgd,khd->hgk", q, k) * batch.scale).softmax(-1)
            out[token] = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)
