"""Lists the plainest calls, which come first in their suites and under a time limit. Most real faults show in these."""

from collections.abc import Iterator

from sdpa_cases.case import Case, grid
from sdpa_cases.suites.families import BSHD, MODERNBERT, Axes, crossed


def plain_calls() -> Iterator[Case]:
    """Yields calls on whole tiles, which take a kernel's fast path, two that are not, and decode with real heads."""
    training: Axes = {"batch": 1, "head_dim": 64, "grads": "qkv", "causal": [False, True]}
    yield from grid(**training, dtype="fp16", heads=1, q_len=128)
    yield Case.of(dtype="fp16", batch=2, heads=3, q_len=70, kv_len=33, head_dim=16, grads="qkv")
    yield Case.of(**MODERNBERT, dtype="fp16", batch=2, heads=2, q_len=72, head_dim=64, causal=True, grads="qkv")
    yield from grid(**training, dtype="bf16", heads=2, q_len=64)
    yield from grid(**training | {"batch": 2}, **BSHD, grad_out_layout="bshd", dtype="bf16", heads=2, q_len=128)
    yield Case.of(dtype="fp32", batch=2, heads=2, q_len=64, head_dim=32, grads="qkv")
    yield Case.of(dtype="fp16", batch=2, heads=4, kv_heads=2, q_len=128, head_dim=128, causal=True, grads="qkv")
    yield Case.of(dtype="bf16", batch=1, heads=1, q_len=256, head_dim=128, causal=True, grads="qkv")
    yield from grid(dtype="fp16", batch=1, heads=2, q_len=[64, 256], kv_len=128, head_dim=64, causal=[False, True])
    decode: Axes = {"batch": 1, "q_len": 1, "kv_len": 13, "dtype": "fp16", "head_dim": 128}
    heads = ((10, 2), (32, 8), (28, 4), (12, 12), (24, 8), (12, 2), (8, 1))
    yield from crossed([{"heads": each, "kv_heads": kv_heads} for each, kv_heads in heads], **decode)
    yield Case.of(dtype="bf16", batch=2, heads=14, kv_heads=2, q_len=1, kv_len=200, head_dim=64)


def plain_requests() -> Iterator[Case]:
    """Yields decode from a paged cache, with one query in each request, and then whole prompts."""
    paged: Axes = {"dtype": "fp16", "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": True, "block": 16}
    batch: Axes = {"requests": "1x20.1x64.1x45", "shuffled": True}
    variants: list[Axes] = [
        {"requests": "1x20"},
        batch,
        {**batch, "unused": "nan"},
        {"requests": "1x20", "cache": ["interleaved", "shared_rows"]},
        {**batch, "dtype": "bf16", "head_dim": 128, "heads": 10, "block": 32},
        {**batch, "dtype": "bf16", "values": "wide"},
        {**batch, "block": 32, "fenced": True},
        {**batch, "cache": "heads_first"},
        {**batch, "kv_heads": 4},
        {"requests": "1x300.1x1100", "shuffled": True},
        {"requests": "64x64.128x128", "block": [0, 16]},
    ]
    yield from crossed(variants, **paged)
