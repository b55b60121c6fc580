"""A kernel for packed requests: `sdpa-harness run --suite decode --backend paged_attention:attention`."""

import torch

import sdpa_harness


@sdpa_harness.packed(block_sizes=[16, 32, 64], window=False, softcap=False)
@sdpa_harness.supports(decode_only=True)
def attention(query, key, value, out, batch):
    for row, keys in enumerate(batch.kv_lens.tolist()):
        if keys:
            k, v = (cache[batch.block_table[row]].flatten(0, 1)[:keys].float() for cache in (key, value))
            q = query[row].float().unflatten(0, (k.shape[1], -1))
            weights = (torch.einsum("hgd,khd->hgk", q, k) * batch.scale).softmax(-1)
            out[row] = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)
