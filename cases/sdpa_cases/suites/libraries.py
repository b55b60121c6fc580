"""Generates the suites `onnx`, `compiled` and `models`, which need other libraries.

ONNX's runtimes and the compilers take time for each new shape, so those suites reuse a few.
"""

from collections.abc import Iterator
from functools import partial

from sdpa_cases.case import Case, grid
from sdpa_cases.suites.families import BSHD, Axes, crossed

OPSETS = (23, 24, 25)
_MASKS: list[Axes] = [
    {"mask": "holes"},
    {"mask": "dead_rows", "mask_shape": "qk"},
    {"mask": "holes", "mask_type": "additive", "mask_shape": "1hqk"},
    {"mask": "dead_rows", "mask_type": "additive", "mask_shape": "b1qk"},
    {"mask": "padding", "mask_shape": "b11k"},
]
_MASKINGS: list[Axes] = [{}, {"causal": True}, *_MASKS, *({**mask, "and_causal": True} for mask in _MASKS[::2])]
_WINDOWS: list[Axes] = [{"left": 3}, {"left": 2, "right": 1}, {"left": 0, "right": 0}]
_crossed = partial(crossed, heads=4, q_len=9, kv_len=21)


def onnx() -> Iterator[Case]:
    """ONNX's Attention and RotaryEmbedding, opset by opset. Needs the extra `onnx`."""
    each_opset: list[Axes] = [{"opset": opset} for opset in OPSETS]
    forms: list[Axes] = [{"merged_heads": [False, True], "kv_heads": [4, 2]}]
    caches: list[Axes] = [{}, {"past": 12}, {"past": 20, "q_len": 1}, {"past": 5}]
    yield from _crossed(each_opset, forms, _MASKINGS, caches, [{"softcap": [0.0, 2.0]}])
    scores: list[Axes] = [{"scores": ["raw", "capped", "masked", "weights"], "softcap": [0.0, 2.0]}]
    yield from _crossed(each_opset, _MASKINGS, caches[:2], scores)
    softmax: Axes = {"dtype": ["fp16", "fp32"], "softmax": ["fp16", "fp32", "fp64"]}
    contexts: list[Axes] = [{"merged_heads": True}, {"past": 12, "scores": "weights"}]
    yield from _crossed(each_opset, [{"dtype": ["fp16", "bf16", "fp64"]}, softmax], _MASKINGS[:3], contexts)
    # Runtimes have fast kernels for half precision, which any option that they lack switches off.
    fast: list[Axes] = [{"dtype": ["fp16", "bf16"], "head_dim": 64, "merged_heads": [False, True], "kv_heads": [4, 2]}]
    yield from _crossed(each_opset[:1], fast, [*_MASKINGS, {"mask": "padding"}], caches[:3])
    smallest: Axes = {"dtype": "fp16", "batch": 1, "heads": 1, "q_len": 1, "kv_len": 4, "head_dim": 64, "past": 3}
    yield from _crossed([smallest], [{"mask": "padding", "opset": [0, *OPSETS[1:]]}])
    others: list[Axes] = [
        {"scale": [1, 0.0625, 0, -0.25]},
        {"v_dim": [8, 24]},
        {"kv_heads": 1},
        {"values": ["large", "negative", "pick", "count"], "kv_len": 300},
        {"q_len": 30},
        {"kv_len": 3},
    ]
    yield from _crossed(each_opset, others, [{"merged_heads": True, "causal": [False, True]}])
    yield from _crossed(each_opset, others[1:2], [{"past": [0, 12]}])
    exported: list[Axes] = [{"scale": [0.0625, 0, -0.25]}, {"dtype": ["fp16", "bf16"]}]
    yield from _crossed(each_opset[:1], exported)
    yield from _crossed(each_opset, [{"dtype": "fp64", "head_dim": 24}])  # Its default scale is not exact in float32.
    shapes: list[Axes] = [{"mask": "holes", "mask_shape": ["k", "1k", "hqk", "11qk", "bh1k"]}]
    padding: list[Axes] = [{"mask": "dead_rows", "mask_type": "additive", "mask_fill": ["min", "-1e4"]}]
    yield from _crossed(each_opset, [*shapes, *padding], [{"merged_heads": True}])

    lengths: list[Axes] = [{"lengths": ["ragged", "empty"], "offset": "end", "batch": 3}]
    yield from _crossed(each_opset[1:], forms, _MASKINGS, lengths)
    yield from _crossed(each_opset[1:], _MASKS, [{"mask_keys": 16}], [*caches[:2], {"lengths": "ragged"}])
    yield from _crossed(each_opset[2:], _WINDOWS, [_MASKINGS[0], *_MASKS[:3]], [*caches, *lengths], [{"kv_heads": 2}])
    yield from _crossed(each_opset[2:], [{"left": 3, "causal": True, "softcap": [0.0, 2.0]}], [*caches, *lengths])

    rotary: list[Axes] = [{"rotary": ["half", "interleaved"], "rotary_dim": [0, 8], "position_ids": [False, True]}]
    contexts = [{"merged_heads": [False, True], "dtype": ["fp32", "fp16", "bf16"], "past": [0, 12]}]
    yield from _crossed(rotary, contexts, kv_heads=2)
    yield from _crossed(each_opset[1:], rotary, kv_heads=2)


def compiled() -> Iterator[Case]:
    """XLA, flex_attention and attention under torch.compile. XLA needs the extra `jax`."""
    variants: list[Axes] = [
        {"values": ["normal", "large", "negative", "pick", "count"], "causal": [False, True]},
        {"mask": ["holes", "dead_rows", "padding", "late", "window"], "mask_shape": "b1qk"},
        {"mask": ["holes", "dead_rows", "window"], "mask_type": "additive", "mask_shape": "b1qk"},
        *_WINDOWS,
        {"left": 70, "causal": True},
        {"lengths": ["ragged", "empty"], "causal": [False, True]},
        {"causal": True, "offset": ["end", "3", "-2"]},
        {"mask": "holes", "mask_shape": "b1qk", "and_causal": True},
        {"softcap": 2.0, "values": "large", "causal": [False, True]},
        {"heads": 4, "kv_heads": 2, "scale": 0.5, "dtype": "bf16"},
        {"grads": "qkv"},
    ]
    yield from crossed(variants, heads=2, q_len=130, kv_len=200)  # There are two blocks of keys, the last one ragged.
    # Inductor chooses templates and tiles by the dtype and the head dim, and compiles the backward apart.
    prefill: Axes = {"dtype": "bf16", "batch": 1, "heads": 2, "q_len": 64, "head_dim": 64, "causal": True}
    longer: Axes = {"dtype": "fp16", "q_len": 256, "head_dim": 128}
    learned: Axes = {"causal": False, "mask": "all", "mask_type": "additive", "mask_shape": "1hqk", "grads": "qkvm"}
    models: list[Axes] = [
        {"grads": "qkv"},
        {**longer, "causal": [False, True], "grads": ["", "qkv"]},
        {**learned, "batch": 2, "dtype": ["bf16", "fp32"]},
        {"batch": 2, "heads": 8, "kv_heads": 2, "q_len": 1, "kv_len": 300, "head_dim": 128, "causal": False},
        {**BSHD, "batch": 2, "q_len": 77, "head_dim": 80, "causal": False, "mask": "padding", "mask_shape": "b11k"},
        {"compile_mode": "autotune", "q_len": 256, "grads": ["", "qkv"]},
        {
            "block_mask": "broadcast",
            "batch": 2,
            "q_len": 200,
            "causal": False,
            "mask": "holes",
            "mask_shape": ["11qk", "b1qk", "1hqk"],
        },
        {"block_mask": "indexed", "batch": 2, "q_len": 300, "left": [-1, 70], "grads": ["", "qkv"]},
        {"block_mask": "indexed", "batch": 3, "q_len": 130, "kv_len": 300, "lengths": "ragged", "offset": "end"},
    ]
    yield from crossed(models, **prefill)
    # The earlier call compiles the code, or makes the BlockMask, which the case's own call reuses on other sizes.
    for grads in ("", "qkv"):
        dynamic = prefill | {"compile_mode": "dynamic", "batch": 2, "grads": grads}
        yield Case.of(**dynamic | {"batch": 3, "q_len": 300}, after=Case.of(**dynamic | {"q_len": 256}))
    indexed = prefill | {"block_mask": "indexed", "q_len": 260, "left": 130}
    yield Case.of(**indexed | {"batch": 3, "heads": 4}, after=Case.of(**indexed))
    # With as many heads as keys, a confusion of the two dims passes every check of shapes.
    yield from grid(**BSHD, batch=1, heads=8, q_len=8, kv_len=[8, 12])

    # Front ends pass cuDNN a dense bias, which may be all zeros, and fold the scale into K.
    dense: Axes = {"mask_type": "additive", "mask_fill": "-1e4", "heads": 2, "q_len": 64, "kv_len": 128}
    biases: list[Axes] = [{"mask": "window", "window": 128}, {"mask": "padding"}, {"mask": "lower_right"}]
    sizes: list[Axes] = [{"dtype": ["fp16", "bf16"], "head_dim": 64}, {"dtype": "bf16", "head_dim": [8, 128, 136]}]
    yield from crossed(sizes, biases, [{"grads": ["", "qkv"]}], **dense, prescaled=True)
    yield Case.of(**dense, prescaled=True, dtype="bf16", head_dim=64, mask="padding", mask_shape="b11k", grads="qkvm")
    yield from grid(prescaled=True, dtype=["fp64", "bf16"], heads=4, q_len=16, causal=True, grads="qkv")


def models() -> Iterator[Case]:
    """Small transformers and diffusers models, each SDPA call judged. Needs the extra `models`."""
    llama: Axes = {"heads": 4, "kv_heads": 2, "kv_len": 270}
    # Stride faults need several blocks of keys, so each model has a call with more than 256.
    variants: list[Axes] = [
        {"model": "modernbert", "q_len": 300, "mask": ["none", "padding"]},
        {"model": "llama", "q_len": 270, "mask": ["none", "left_padding"], **llama},
        {"model": "llama_decode", "q_len": 1, "mask": ["none", "left_padding"], **llama},
        {"model": "llama_decode", "q_len": 4, **llama},
        {"model": "llama_static", "q_len": 1, "mask": ["none", "left_padding"], **llama},
        {"model": "gpt2", "q_len": 261, "mask": ["none", "left_padding"]},
        {"model": "t5", "q_len": 19, "kv_len": 261, "mask": "padding"},
        {"model": "whisper", "q_len": 19, "kv_len": 275},
        {"model": "unet", "q_len": 288, "kv_len": 77, "mask": "padding"},
        {"model": "dit", "q_len": 289},
    ]
    trained = (("modernbert", "padding"), ("llama", "none"), ("t5", "padding"))
    for case in crossed(variants, heads=2, head_dim=32, dtype=["fp32", "fp16"]):  # Flash and cuDNN support no fp32.
        yield case
        if (case.axis("model"), case.problem.mask) in trained and case.problem.dtype == "fp16":
            yield Case.of(**case.axes() | {"dtype": "bf16", "grads": "qkv"})
