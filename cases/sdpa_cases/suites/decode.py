"""Generates the suite `decode`, the attention calls that serving engines make.

`7x20.1x20` is a batch of two requests, each written as queries x keys, and `+` starts the next step.
"""

from collections.abc import Iterator
from functools import partial

from sdpa_cases.case import Case
from sdpa_cases.suites.families import DECODE_LENGTHS, GROUPS, Axes, crossed
from sdpa_cases.suites.plain import plain_requests

_BATCHES = (
    "7x20.1x20.0x0",  # Speculative decoding, decode and an idle slot.
    "1x1.1x16.1x17.1x33",  # Decode around a block's edge.
    "4x19.4x32.4x4",  # Speculative decoding, with as many queries in each request.
    "0x0.33x33.0x9.1x70.5x40",  # Prefill beside decode, and a request that skips a step.
)
_LONG = "1x700.1x257.1x256"
_PREFILL = "130x130.65x300.1x129"
_REPLAYS = (
    "7x20.1x20.0x0+1x21.7x27.0x0",
    "1x40.1x15.1x31+1x41.1x16.1x32+1x42.1x17.1x33+1x3.1x18.0x0",  # Blocks fill, and requests come and go.
    "3x18.3x30+3x21.3x33+3x5.0x0",
    "1x9.0x0.0x0+2x50.5x5.1x17+0x0.0x0.8x25",
)
_CACHES: list[Axes] = [{}, {"block": 16}, {"block": 16, "shuffled": True, "prefix": 16}]
_DTYPES = ["fp32", "fp16", "bf16"]
_crossed = partial(crossed, dtype="fp16", heads=4, kv_heads=2, head_dim=32, causal=True)


def decode() -> Iterator[Case]:
    """Packed requests, paged caches, flattening, features, and replay through stable buffers."""
    yield from plain_requests()
    batches: list[Axes] = [{"requests": _BATCHES, "flattened": [False, True], "pad_tokens": 2}]
    paged: list[Axes] = [{"block": 16, "shuffled": True}]
    yield from _crossed(batches, _CACHES, [{"dtype": _DTYPES, "unused": ["junk", "nan"]}])
    yield from _crossed(batches, [{"block": [1, 5, 32, 256], "shuffled": True, "prefix": [0, 18]}])
    variants: list[Axes] = [
        {"left": [0, 3, 16]},
        {"softcap": 2.0, "values": "large"},
        {"kv_heads": [4, 1]},
        {"heads": 6},
        {"head_dim": [64, 80, 128]},
        {"v_dim": 16},
        {"scale": 0.5},
        {"fused": True},
        {"pad_tokens": 0},
        {"host_excess": [3, 16]},
        {"values": ["large", "negative", "count"]},
    ]
    yield from _crossed(batches, [{}, *paged], variants)
    yield from _crossed([{"requests": [*_BATCHES, "5x3.2x40"], "causal": False, "dtype": _DTYPES}], _CACHES)
    yield from _crossed([{"requests": ["9x9.33x33.1x1", "16x16.16x16"], "dtype": _DTYPES, "kv_heads": 4}])
    variants = [{"dtype": _DTYPES, "values": ["normal", "count"]}, {"left": 100}]
    yield from _crossed([{"requests": [_LONG, _PREFILL]}], [{}, *paged, {"block": 256, "shuffled": True}], variants)

    replays: list[Axes] = [{"requests": _REPLAYS, "flattened": [False, True], "pad_tokens": 2}]
    replayed: list[Axes] = [{"dtype": _DTYPES}, {"unused": "nan"}, {"host_excess": 3}, {"left": 16}]
    yield from _crossed(replays, [*_CACHES, {"block": 256, "shuffled": True}], replayed)
    dense: list[Axes] = [{}, {"causal": False, "mask": "holes"}, {"causal": False, "q_len": 1, "kv_len": 300}]
    yield from _crossed([{"replays": 3, "q_len": 65, "kv_heads": 4, "dtype": _DTYPES, "grads": ["", "qkv"]}], dense)

    # A kernel splits the keys according to the longest request, so in one batch the longest ends late in a split.
    lengths = [".".join(f"1x{keys}" for keys in DECODE_LENGTHS[:count]) for count in (4, len(DECODE_LENGTHS))]
    groups: list[Axes] = [{"heads": group, "kv_heads": 1} for group in GROUPS]
    sizes: list[Axes] = [{"dtype": "fp16", "head_dim": 64}, {"dtype": "bf16", "head_dim": 128}]
    yield from _crossed([{"requests": lengths}], paged, groups, sizes)
    yield from _crossed([{"requests": "1x33000.1x20", "kv_heads": 1}], paged, [{"values": ["normal", "count"]}])
    yield from _crossed([{"requests": _BATCHES, "fenced": True, "head_dim": [64, 80]}], _CACHES[:2])
    # Only these reach cuDNN through torch's varlen_attn: over 128 queries, with no causality and no GQA.
    yield from _crossed([{"requests": _PREFILL, "causal": False, "kv_heads": 4, "dtype": ["fp16", "bf16"]}])
    yield from _paged_decode()
    yield from with_features()


def _paged_decode() -> Iterator[Case]:
    """Yields each block size with each way of storing a cache, each kind of values, NaN and a fence."""
    variants: list[Axes] = [
        {"cache": ["interleaved", "shared_rows", "heads_first"]},
        {"dtype": "bf16", "values": ["wide", "large", "negative", "offset", "pick", "count"]},
        {"values": "overflow"},
        {"unused": "nan"},
        {"fenced": True, "shuffled": False},
    ]
    blocks: list[Axes] = [{"block": [8, 16, 32, 64, 128, 256]}]
    yield from _crossed(blocks, variants, requests="1x70.1x20.1x128.1x260", shuffled=True, head_dim=64)
    others: list[Axes] = [{"requests": _BATCHES[3]}, {"requests": _LONG, "dtype": "bf16"}, {"requests": _REPLAYS[1]}]
    yield from _crossed(others, variants[:1], block=16, shuffled=True)
    yield from _crossed([{"cache": "shared_rows", "head_dim": 192, "v_dim": 128}], requests="1x20.1x45", block=16)
    bits: list[Axes] = [
        {"requests": "1x2100.1x40.1x700.1x1100", "same_bits": "batch"},
        {"requests": "1x1100", "host_excess": 3000, "same_bits": "padded"},
        {"requests": "520x520", "heads": 2, "kv_heads": 1, "same_bits": "decode"},
        {"requests": "300x300", "heads": 2, "kv_heads": 1, "same_bits": "backward", "grads": "qkv", "block": 0},
    ]
    yield from _crossed(bits, dtype=["bf16", "fp32"], head_dim=64, block=16)


def with_features() -> Iterator[Case]:
    """Yields requests with features that a kernel must opt into: sinks, ALiBi, the LSE, an fp8 cache, a backward."""
    together: Axes = {"sinks": True, "lse": True, "left": 16, "softcap": 2.0}
    features: list[Axes] = [{"sinks": True}, {"alibi": True}, {"lse": True}, {"sinks": True, "left": 100}, together]
    fp8: list[Axes] = [{"fp8_cache": True}, {"fp8_cache": True, "alibi": True, **together}]
    forms: list[Axes] = [
        {"requests": _BATCHES[3], "pad_tokens": 2},
        {"requests": _BATCHES[0], "block": 16, "shuffled": True, "prefix": 16, "flattened": True, "pad_tokens": 2},
        {"requests": _LONG, "block": 256, "dtype": "bf16", "head_dim": 128},
        {"requests": _PREFILL, "block": 16, "shuffled": True, "dtype": "fp32", "unused": "nan"},
        {"requests": _BATCHES[1], "block": 16, "heads": 16, "kv_heads": 1, "head_dim": 64, "values": "large"},
        {"requests": _REPLAYS[0], "block": 16, "fused": True, "pad_tokens": 2},
    ]
    yield from _crossed(forms, [*features, *fp8])
    training: list[Axes] = [{"requests": [_BATCHES[3], "70x70.1x1.133x133"], "grads": "qkv", "pad_tokens": 2}]
    contexts: list[Axes] = [
        {"dtype": _DTYPES, "causal": [False, True]},
        {"head_dim": [64, 128], "kv_heads": 4},
        {"v_dim": 16},
        {"fused": True},
        {"fenced": True, "pad_tokens": 0},
        {"left": 16},
        {"softcap": 2.0},
        {"alibi": True},
        {"sinks": True, "grads": ["qkv", "qkvs"]},
        together | {"grads": "qkvs"},
    ]
    yield from _crossed(training, contexts)


def far_blocks() -> Iterator[Case]:
    """Yields used blocks that start 2^31 and 2^32 elements into the cache, where a 32-bit offset has wrapped."""
    caches: list[Axes] = [{"block": 16, "shuffled": True}, {"block": 256, "dtype": "bf16"}]
    yield from _crossed([{"requests": ["1x33.1x300", "20x20.3x40"], "head_dim": 128, "far": [31, 32]}], caches)
    yield from _crossed([{"requests": "1x33.1x300", "head_dim": 128, "far": 31, "fp8_cache": True}], caches[:1])
