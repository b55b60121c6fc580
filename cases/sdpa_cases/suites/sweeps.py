"""Lists hand-written cases: the suites `smoke` and `huge`, and what `top_up` adds to `pr`, `nightly` and `features`.

Most sweeps vary one thing and keep the rest plain, so that a failure shows its own cause. The others hold what the
covering arrays (generated cases with every pair of parameter values) leave out: exact sizes, unusual calls, and each
code path of a kernel.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from sdpa_cases.axes import DTYPES
from sdpa_cases.case import Case, axis_choices, grid
from sdpa_cases.generate import Rng
from sdpa_cases.generate.factors import LENGTH_CLASSES
from sdpa_cases.suites import families
from sdpa_cases.suites.decode import far_blocks
from sdpa_cases.suites.families import ADDITIVE_HOLES, GPU_DTYPES, MODEL_MASKS, MODERNBERT, Axes, crossed, merged
from sdpa_cases.suites.plain import plain_calls
from sdpa_cases.suites.regressions import reported_cases

_HALF = ("fp16", "bf16")
_HEAD_DIMS = (16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 160, 192, 224, 256)
_HEAD_DIM_PAIRS = (
    *((192, 128), (576, 512), (96, 64), (128, 96), (128, 64), (256, 128), (64, 32)),
    *((32, 64), (64, 128), (96, 128), (128, 256), (64, 256), (64, 512)),
)
_LAYOUTS = [{}, families.BSHD, MODERNBERT]
_GRADS = ("", "qkv")
_TRAIN_AND_INFER = ("qkv", "")  # Kernels take another code path for inference, or support only inference.


def smoke() -> Iterator[Case]:
    """The plainest calls, and each layout, mask shape, kind of values and flag at least once, at small sizes."""
    yield from plain_calls()
    # These have more than one block of keys, since a stride fault may not affect the first block.
    yield from crossed(families.MODEL_LAYOUTS, dtype="fp32", q_len=133, heads=2, head_dim=32)
    yield from crossed(families.MODEL_LAYOUTS, dtype="fp16", q_len=72, heads=2, head_dim=64, causal=True, grads="qkv")
    yield from crossed(families.MODEL_LAYOUTS, dtype="bf16", q_len=19, kv_len=261, heads=4, kv_heads=2, grads="qkv")
    padding: Axes = {"mask": "padding", "mask_type": "additive", "mask_shape": "b1qk", "mask_fill": "min"}
    yield Case.of(**MODERNBERT, **padding, q_len=264, heads=2, head_dim=64)
    strided = families.STRIDED_LAYOUTS
    yield from families.each_tensor_in(strided, dtype="fp16", q_len=24, kv_len=72)
    yield from families.each_tensor_in(strided, **ADDITIVE_HOLES, dtype="bf16", q_len=24, kv_len=72, grads="qkv")
    yield from crossed(families.BROADCASTS, dtype="fp16", kv_len=40, grads="qkv")

    yield from crossed(families.MASK_BROADCASTS, **ADDITIVE_HOLES, dtype="fp32", q_len=9, kv_len=40)
    yield from grid(dtype="bf16", q_len=9, kv_len=40, mask="dead_rows", mask_shape=families.MASK_SHAPES)
    yield from crossed(MODEL_MASKS, dtype="fp16", q_len=70, grads="qkv")
    yield from crossed(MODEL_MASKS, dtype="bf16", q_len=33, kv_len=70, mask_type="additive")
    fills = ["-inf", "min", "-1e9", "-1e4"]
    yield from grid(kv_len=40, mask="dead_rows", mask_type="additive", mask_fill=fills, grads=_GRADS)
    yield from grid(dtype=["fp16", "fp64"], kv_len=40, mask="holes", mask_type=["additive", "fp32"])

    yield from grid(dtype=list(DTYPES), q_len=[1, 33, 70], kv_len=33, causal=[False, True], grads="qkv")
    yield from grid(dtype="bf16", heads=4, kv_heads=[1, 2], q_len=[1, 40], kv_len=40, grads=_GRADS)
    yield from grid(dtype=["fp16", "fp32"], kv_len=40, v_dim=[8, 32], grads=_GRADS)
    yield from grid(dtype=["fp16", "fp32"], q_len=32, scale=[1, 0.05, 0, -0.5], causal=[False, True])
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=5, kv_len=[1, 3, 600], head_dim=[8, 128], grads="qkv")
    yield from grid(dtype="fp16", batch=1, heads=2, q_len=5, kv_len=1025, head_dim=[20, 256], grads="qkv")
    yield Case.of(dtype="fp16", heads=4, kv_heads=2, kv_len=40, mask="holes", grads="qkv")
    window: Axes = {"mask": "window", "window": 5, "mask_shape": "qk"}
    yield Case.of(**window, dtype="bf16", heads=1, q_len=192, values="negative", grads="qkv")

    sizes: Axes = {"heads": 2, "q_len": 40, "kv_len": 140, "head_dim": 32}
    yield from families.extreme_values("fp16", **sizes, causal=True)
    yield from families.extreme_values("bf16", **sizes, grads=_TRAIN_AND_INFER)
    values = ["count", "pick", "negative", "offset"]
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=8, kv_len=4099, head_dim=64, values=values)
    yield from grid(**ADDITIVE_HOLES, dtype="bf16", kv_len=40, mask_shape=["bhqk", "1h1k"], grads="qkvm")
    yield from grid(dtype="fp16", q_len=72, head_dim=64, dropout=0.25, causal=[False, True], grads=_GRADS)
    yield Case.of(dtype="bf16", q_len=9, kv_len=140, values="constant", scale=0.25)
    masks = ["all", "lower_right", "padded_lower", "late", "one_dead_row"]
    yield from grid(dtype="bf16", q_len=24, kv_len=140, mask=masks)
    for layout in ("alternate_rows", "stray", "aligned16", "aligned64"):
        yield Case.of(dtype="fp16", batch=1, kv_len=72, q_layout=layout, v_layout=layout, grads="qkv")
    yield Case.of(dtype="fp16", kv_len=72, values="overflow", k_layout="overlapping", v_layout="overlapping")
    yield Case.of(dtype="fp16", heads=2, q_len=19, kv_len=75, head_dim=64, fenced=True, grads="qkv")
    yield Case.of(dtype="bf16", heads=2, q_len=67, head_dim=128, causal=True, fenced=True, grads="qkv")
    yield Case.of(dtype="fp16", batch=1, heads=16, kv_heads=1, q_len=1, kv_len=250, head_dim=128)
    # One query with many keys takes the path that splits the keys. Large logits test what fp16 saves for a backward.
    yield Case.of(dtype="fp16", batch=1, heads=1, q_len=1, kv_len=8200, head_dim=64, mask="padding")
    yield Case.of(dtype="fp16", batch=1, heads=2, q_len=33, kv_len=72, head_dim=64, values="negative", grads="qkv")
    yield from families.after_a_similar_call(dtype="fp16", q_len=41, kv_len=56)
    # A larger call leaves its data in a workspace that is rounded up to whole tiles.
    larger = Case.of(dtype="fp16", batch=3, heads=2, q_len=64, kv_len=128, values="offset", grads="qkv")
    yield Case.of(dtype="fp16", heads=2, q_len=45, kv_len=100, grads="qkv", after=larger)
    yield from _same_bits(dtype="bf16", heads=1, head_dim=64, length=512)
    yield Case.of(batch=4, heads=2, q_len=1, kv_len=1100, head_dim=32, same_bits="batch")

    yield from families.each_tensor_in(["misaligned"], dtype="fp16", kv_len=40)
    yield Case.of(dtype="fp16", kv_len=40, v_layout="odd_rows", grads="qkv")
    yield Case.of(**families.qkv_layouts("misaligned", "misaligned", "misaligned"), heads=2, q_len=64, head_dim=64)
    yield from families.each_tensor_in(["misaligned"], **ADDITIVE_HOLES, dtype="bf16", kv_len=40, grads="qkv")


def huge() -> Iterator[Case]:
    """Batches and heads above 65,535, and indices above 2^31 and 2^32, judged on sampled rows and by identities."""
    # Two dims of a CUDA grid end at 65,535.
    axes: Axes = {"huge": True, "q_len": 4, "kv_len": 9, "head_dim": 16}
    for size in (65535, 65536, 65537):
        yield from grid(**axes, dtype="fp16", batch=size, heads=2, grads=_GRADS)
        yield from grid(**axes, dtype="bf16", batch=1, heads=size, grads=_GRADS)
    yield Case.of(**axes, dtype="fp32", batch=65537, heads=1, mask="padding", mask_shape="b11k", grads="qkv")
    yield Case.of(**axes, dtype="fp16", batch=1, heads=65540, kv_heads=16385, grads="qkv")
    yield Case.of(huge=True, dtype="bf16", batch=257, heads=256, q_len=9, causal=True, v_layout="bshd", grads="qkv")

    # These small views reach far into a large buffer, as a KV cache's do. They cost memory but little time.
    axes = {"huge": True, "dtype": "fp16", "batch": 3, "heads": 2, "q_len": 33, "kv_len": 136, "head_dim": 64}
    for reach in (2**31, 2**32):
        # Each stride fits 32 bits, and its product with the last index does not.
        by_batch, by_row = f"{reach // 2 + 64}x16384x64x1", f"128x64x{reach // 128 + 512}x1"
        for tensor in ("q", "k", "v", "grad_out"):
            yield Case.of(**axes, grads="qkv", **{f"{tensor}_layout": by_batch})
        yield from (Case.of(**axes, grads="qkv", **{f"{tensor}_layout": by_row}) for tensor in "kv")
        yield Case.of(**{**axes, "q_len": 136}, grads="qkv", q_layout=by_row)
        yield Case.of(**{**axes, "batch": 2, "heads": 3}, grads="qkv", k_layout=f"16384x{reach // 2 + 64}x64x1")
        yield Case.of(**axes, mask="holes", mask_type="additive", mask_layout=f"{reach // 2 + 64}x8192x136x1")

    for rows in (46400, 65600):  # Their squares exceed 2^31 and 2^32.
        axes = {"huge": True, "dtype": "bf16", "batch": 1, "heads": 1, "q_len": rows, "head_dim": 16}
        yield Case.of(**axes, causal=True, grads="qkv")
        yield Case.of(**axes, mask="holes", mask_type="additive", mask_shape="qk")
    for batch in (2049, 4097):  # K and V, and then Q and the output, exceed 2^31 and 2^32 elements.
        yield from grid(huge=True, dtype="bf16", batch=batch, heads=8, q_len=1, kv_len=1024, head_dim=128, grads=_GRADS)
        yield from grid(huge=True, dtype="fp16", batch=batch, heads=8, q_len=1024, kv_len=8, head_dim=128, grads=_GRADS)
    yield from far_blocks()
    yield from (case for case in reported_cases() if case.problem.huge)


def pr_sweeps() -> Iterator[Case]:
    yield from smoke()
    for dtype in DTYPES:
        yield from _layouts_and_sizes(dtype=dtype)
    yield from _masks(dtype="bf16", mask_type=["bool", "additive"])
    additive: Axes = {"dtype": list(DTYPES), "mask_type": "additive"}
    yield from crossed(MODEL_MASKS, **additive, q_len=72, mask_fill=["min", "-1e4"], grads="qkv")
    learned_bias: Axes = {**additive, "q_len": 35, "mask": "dead_rows", "grads": ["qkvm", "m"]}
    yield from grid(**learned_bias, kv_len=133, mask_shape=["bhqk", "1hqk", "b11k", "qk"])
    yield from grid(**learned_bias, kv_len=72, mask_shape=["1hqk", "b11k"], mask_layout="expanded")
    yield from _values()
    dropout: Axes = {"dtype": GPU_DTYPES, "head_dim": 64, "grads": _TRAIN_AND_INFER}
    yield from grid(**dropout, q_len=136, kv_len=200, dropout=[0.125, 0.5])
    yield from grid(**dropout, **MODERNBERT, q_len=70, heads=4, kv_heads=2, causal=True, dropout=0.25)
    yield from grid(**dropout, q_len=40, kv_len=72, mask="padding", mask_shape="b11k", dropout=0.1)
    yield from grid(dtype=GPU_DTYPES, q_len=[1, 5], kv_len=[1, 2, 7], head_dim=[8, 16, 32], grads="qkv")
    yield from families.after_a_similar_call(dtype="bf16", q_len=45, kv_len=136, head_dim=64, grads="qkv")
    yield from families.after_a_similar_call(dtype="fp32", q_len=49, kv_len=136, head_dim=64, grads="qkv")
    yield from _each_length(dtype="bf16", head_dim=64, grads="qkv")
    yield from _coinciding_sizes(dtype="bf16")
    yield from _odd_strides_and_empty_tensors(dtype="fp16")
    yield from _causal_biases(dtype="bf16", mask_type="causal_bias")
    yield from _low_ranks(dtype="fp32")
    yield from _model_sized(dtype="bf16")
    yield from _past_the_limits(dtype="fp16", batch=1, heads=2, q_len=33, kv_len=72)
    for invalid in axis_choices("invalid")[1:]:
        yield Case.of(dtype="fp16", kv_len=40, invalid=invalid, mask="holes" if invalid.endswith("mask") else "none")
    yield from itertools.chain(_prefill(), _few_queries(), _gqa_groups(), _long_keys(), _fenced())
    # With a head dim of 0, every score is 0 and the answer is the mean of V.
    yield from grid(dtype=["fp16", "fp32"], head_dim=0, v_dim=8, causal=[False, True], grads=["", "v"])
    yield Case.of(**ADDITIVE_HOLES, head_dim=0, v_dim=1)
    # The rounding errors of a dot product of equal terms add up. A correct kernel must pass.
    axes: Axes = {"dtype": ["fp32", "bf16"], "batch": 1, "heads": 1, "q_len": 32, "kv_len": 64, "grads": "qkv"}
    yield from grid(**axes, head_dim=128, values="offset", v_repeats="d", grad_out_repeats="bhld")
    yield from grid(**axes, head_dim=512, q_repeats="d", k_repeats="d")
    whole_tiles: Axes = {"batch": 1, "heads": 1, "causal": [False, True], "grads": "qkv"}
    yield from grid(**whole_tiles, dtype=GPU_DTYPES, q_len=[128, 256], head_dim=[64, 128])
    yield from grid(**whole_tiles | {"heads": 2}, dtype=_HALF, q_len=256, head_dim=64)
    yield from grid(**whole_tiles, dtype=_HALF, q_len=2048, head_dim=64)
    yield from _same_bits(dtype="fp16", heads=1, head_dim=128, length=1024)
    yield from _same_bits(dtype="fp32", heads=1, head_dim=64, length=512)
    # Only so many heads fill a GPU, which then splits the keys less than it does for one request.
    yield Case.of(dtype="bf16", batch=32, heads=4, q_len=1, kv_len=1100, head_dim=64, k_repeats="h", same_bits="batch")


def nightly_sweeps() -> Iterator[Case]:
    lengths = _lengths((1, 257), (62, 62), (64, 192), (129, 97), (128, 128), (261, 300), (33, 1023))
    axes: Axes = {"dtype": GPU_DTYPES, "heads": 2, "head_dim": 64, "causal": [False, True], "grads": "qkv"}
    yield from crossed(lengths, families.MODEL_LAYOUTS, **axes)
    yield from _masks(dtype=GPU_DTYPES, mask_type=["bool", "additive"])
    yield from _each_length(dtype="fp16", head_dim=128, causal=True, grads="qkv")
    yield from _each_length(**ADDITIVE_HOLES, dtype="fp32", head_dim=32, grads="qkv")
    for sweep in (_coinciding_sizes, _odd_strides_and_empty_tensors, _low_ranks):
        yield from sweep(dtype=list(DTYPES))
    yield from _causal_biases(dtype=list(DTYPES), mask_type="causal_bias")
    yield from _model_sized(dtype="fp16")
    decode: Axes = {"batch": 1, "heads": 32, "kv_heads": 8, "q_len": 1, "kv_len": 2049, "head_dim": 128}
    yield from crossed(families.MODEL_LAYOUTS, **decode, dtype="bf16")
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=[704, 1023, 1024], head_dim=64, causal=True, grads="qkv")


def _each(axis: str, values: Sequence[object]) -> list[Axes]:
    return [{axis: value} for value in values]


def _lengths(*pairs: tuple[int, int]) -> list[Axes]:
    return [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in pairs]


def _same_bits(*, length: int, **axes: Any) -> Iterator[Case]:
    """Yields the cases of the table of determinism, at lengths at which kernels split the keys."""
    yield Case.of(**axes, batch=1, q_len=length, causal=True, grads="qkv", same_bits="backward")
    yield from grid(**axes, batch=1, q_len=length, causal=True, same_bits=["padded", "decode"])
    decode: Axes = {**axes, "heads": 2, "q_len": 1, "kv_len": 2 * length + 76}
    yield Case.of(**decode, batch=4, same_bits="batch")
    yield Case.of(**decode, batch=1, mask="padding", mask_shape="b11k", same_bits="padded")


def _layouts_and_sizes(**axes: Any) -> Iterator[Case]:
    strided = families.STRIDED_LAYOUTS
    yield from families.each_tensor_in(strided, **axes, q_len=136, head_dim=32, causal=True, grads="qkv")
    yield from families.each_tensor_in(strided, **axes, **ADDITIVE_HOLES, q_len=40, kv_len=264, grads="qkv")
    yield from crossed(families.BROADCASTS, **axes, q_len=65, kv_len=136, grads="qkv")
    yield from crossed(families.BROADCASTS[:-1], **axes, q_len=1, kv_len=72, causal=True)
    grouped: Axes = {"heads": 8, "kv_heads": [1, 2]}
    yield from grid(**axes, **grouped, q_len=[1, 65], kv_len=[65, 300], causal=[False, True], grads="qkv")
    yield from grid(**axes, q_len=35, kv_len=67, head_dim=[1, 4, 20, 40, 96, 128, 256], grads=_GRADS)
    yield from grid(**axes, q_len=35, kv_len=67, head_dim=64, v_dim=[8, 128], causal=[False, True], grads="qkv")
    yield from grid(**axes, q_len=67, scale=[1, 0.02, 0, -0.5], causal=[False, True], grads="qkv")
    yield from grid(**axes, q_len=35, kv_len=67, grads=["q", "k", "v"])


def _masks(**axes: Any) -> Iterator[Case]:
    yield from crossed(families.MASK_BROADCASTS, **axes, q_len=35, kv_len=72, mask="dead_rows", grads="qkv")
    yield from crossed(_lengths((192, 192), (20, 361), (140, 70)), MODEL_MASKS, **axes, heads=4, grads="qkv")
    shapes = ["bhqk", "1h1k", "b1qk"]
    yield from grid(**axes, heads=8, kv_heads=[1, 2], kv_len=72, mask="holes", mask_shape=shapes, grads="qkv")
    yield from crossed(MODEL_MASKS, **axes, heads=4, kv_heads=2, kv_len=640)


def _values() -> Iterator[Case]:
    for dtype in DTYPES:
        axes: Axes = {"dtype": dtype, "heads": 2, "head_dim": 64, "grads": _TRAIN_AND_INFER}
        yield from families.extreme_values(**axes, q_len=67, kv_len=261)
        yield from families.extreme_values(**axes, q_len=133, causal=True)
        yield from families.extreme_values(**axes, q_len=64, kv_len=192, mask="holes", mask_shape="b1qk")
        padding: Axes = {"mask": "left_padding", "mask_type": "additive", "mask_shape": "b11k"}
        yield from families.extreme_values(**axes, **padding, q_len=20, kv_len=136)
        # The products exceed fp16's range, first with ordinary logits, and then with logits that exceed it too.
        yield from grid(**axes, q_len=40, kv_len=72, values="overflow", scale=[2.0**-19, 1])
        values = ["normal", "negative", "offset", "count", "pick"]
        yield from grid(**axes, batch=1, q_len=32, kv_len=[1025, 4099], values=values)
    one_head: Axes = {"batch": 1, "heads": 1}
    yield from grid(dtype=_HALF, **one_head, q_len=[1, 3], kv_len=[4096, 8193], head_dim=128, values="count")
    yield from grid(
        dtype=_HALF, **one_head, q_len=1030, head_dim=64, causal=True, values="count", grads=_TRAIN_AND_INFER
    )
    yield from grid(dtype=_HALF, **one_head, q_len=1030, kv_len=72, head_dim=64, grads=_TRAIN_AND_INFER)
    # Each of four thousand keys carries half of some row's weight, in the forward and in the backward.
    yield from grid(
        dtype="bf16", **one_head, q_len=2050, kv_len=4099, head_dim=128, values="pair", grads=_TRAIN_AND_INFER
    )
    # Each head dim and dtype has its own kernel.
    axes = {"dtype": _HALF, "batch": 1, "heads": 2, "head_dim": [32, 64, 96, 128, 256], "grads": _TRAIN_AND_INFER}
    yield from crossed(_lengths((65, 129), (130, 63)), **axes, **MODERNBERT, causal=[False, True])
    yield from grid(**axes, q_len=33, kv_len=72, values=["overflow", "negative"])


def _each_length(**axes: Any) -> Iterator[Case]:
    """Yields each exact length once as q_len and once as kv_len, as covering arrays cover only classes of lengths."""
    lengths = list(itertools.chain(*LENGTH_CLASSES.values()))
    yield from grid(**axes, batch=1, heads=2, q_len=lengths, kv_len=24)
    yield from grid(**axes, batch=1, heads=2, q_len=24, kv_len=lengths, v_layout="bshd")


def _coinciding_sizes(**axes: Any) -> Iterator[Case]:
    """Yields cases with equal sizes, in which confusing two dims passes every shape check."""
    axes |= {**MODERNBERT, "grads": "qkv", "grad_out_layout": "bshd"}
    for batch, heads, length, head_dim in ((2, 16, 16, 64), (8, 8, 8, 8), (2, 3, 64, 64), (2, 32, 5, 32)):
        yield from grid(**axes, batch=batch, heads=heads, q_len=length, head_dim=head_dim)


def _odd_strides_and_empty_tensors(**axes: Any) -> Iterator[Case]:
    """Yields dim orders that no named layout has, overlapping rows, strides on dims of size 1, and sizes of 0."""
    sizes: Axes = {"q_len": 24, "kv_len": 136, "head_dim": 16, "grads": "qkv"}
    yield from grid(**axes, **sizes, k_layout="2176x4352x16x1", v_layout="16x32x104x1+24")
    yield from grid(**axes, **sizes, q_layout="8x16x8x1", k_layout="0x8x16x1")
    yield from grid(**axes, **sizes, **ADDITIVE_HOLES, mask_shape="qk", mask_layout="1x1")
    yield from grid(**axes, batch=1, heads=4, q_len=1, kv_len=136, q_layout="0x16x4608x1", grads="qkv")
    yield from grid(**axes, heads=1, head_dim=1, q_layout="17x3x1x7", k_layout="17x17x1x5", grads="qkv")
    empty: list[Axes] = [{"batch": 0}, {"q_len": 0, "kv_len": 9}, {"kv_len": 0}, {"q_len": 0}]
    yield from crossed(empty, [{"grads": _GRADS}, {"causal": True}, {"mask": "all", "mask_type": "additive"}], **axes)


def _causal_biases(**axes: Any) -> Iterator[Case]:
    lengths = _lengths((1, 130), (33, 200), (72, 72), (130, 131))
    yield from crossed(lengths, **axes, batch=1, head_dim=64, mask="lower_right", grads=_GRADS)
    yield from grid(**axes, heads=4, kv_heads=2, kv_len=72, mask="lower_right", head_dim=20)
    yield from grid(**axes, kv_len=72, mask="lower", grads="qkv")


def _low_ranks(**axes: Any) -> Iterator[Case]:
    yield from grid(**axes, kv_len=40, mask="holes", mask_shape="k", mask_type=["bool", "additive"])
    yield from grid(**axes, rank=2, batch=1, heads=1, kv_len=40, causal=[False, True], grads="qkv")


def _past_the_limits(**axes: Any) -> Iterator[Case]:
    """Yields calls just past each limit of a fused kernel, which must either decline them or get them right."""
    yield from grid(**axes, head_dim=[12, 136, 200, 264, 520], grads=_GRADS)
    yield from grid(**axes, head_dim=192, v_dim=128, grads=_GRADS)
    yield Case.of(**axes, head_dim=64, v_dim=60, grads="qkv")
    yield Case.of(**axes, head_dim=256, dropout=0.1, grads="qkv")
    yield Case.of(**axes | {"q_len": 1}, head_dim=64, dropout=0.25)
    yield Case.of(**axes | {"dtype": "fp32"}, head_dim=6, grads="qkv")


def _model_sized(**axes: Any) -> Iterator[Case]:
    """Yields calls of real models' sizes: decode, prefill, and an encoder layer."""
    decoder: Axes = {"batch": 1, "heads": 32, "kv_heads": 8, "head_dim": 128}
    cached = families.qkv_layouts("bshd", "cache", "cache")
    yield Case.of(**axes, **decoder, **cached, q_len=1, kv_len=4097)
    yield Case.of(**axes, **decoder, **cached, q_len=8, kv_len=2000, mask="padded_lower", mask_shape="b1qk")
    yield Case.of(**axes, **decoder, **families.BSHD, q_len=160, causal=True, grads="qkv")
    yield Case.of(**axes, **MODERNBERT, heads=12, q_len=200, head_dim=64, mask="padding", mask_shape="b11k")


def _code_paths(full: Sequence[list[Axes]], sampled: Sequence[list[Axes]], **fixed: Any) -> Iterator[Case]:
    """Yields every combination of the lists in `full`, each with a random entry from every list in `sampled`.

    A fault may affect only one code path, which pairs of axes can miss. So `full` holds the axes that choose the path.
    """
    rng = Rng(len(full))
    for parts in itertools.product(*full):
        yield Case.of(**merged((fixed, *map(rng.pick, sampled), *parts)))


def _prefill() -> Iterator[Case]:
    """Yields each head dim in each dtype, on whole and partial tiles. A case with gradients tests inference too."""
    shapes: list[Axes] = [
        {"q_len": 64},
        {"q_len": 64, "causal": True},
        {"q_len": 37, "kv_len": 139},
        {"q_len": 133, "causal": True},
        {"q_len": 133, "kv_len": 32, "mask": "holes", "mask_shape": "b1qk"},
    ]
    pairs: list[Axes] = [{"head_dim": head_dim, "v_dim": v_dim} for head_dim, v_dim in _HEAD_DIM_PAIRS]
    dtypes = _each("dtype", GPU_DTYPES)
    yield from _code_paths([dtypes, _each("head_dim", _HEAD_DIMS), shapes], [_LAYOUTS], batch=1, heads=2, grads="qkv")
    yield from _code_paths([dtypes, pairs, shapes[1:3]], [_LAYOUTS], batch=1, heads=2, grads="qkv")


def _few_queries() -> Iterator[Case]:
    """Yields calls that select the kernels for few queries, with each way of broadcasting a mask."""
    shapes = _each("mask_shape", ("bhqk", "b1qk", "1hqk", "11qk", "b11k", "1h1k"))
    dtypes, queries = _each("dtype", GPU_DTYPES), _each("q_len", (1, 5))
    types, keys = _each("mask_type", ("bool", "additive")), _each("kv_len", (24, 70, 133))
    full = [dtypes, _each("head_dim", (64, 96, 128, 256)), shapes, queries]
    yield from _code_paths(full, [types, keys], heads=2, mask="holes")
    full = [_each("head_dim", (64, 128)), _each("q_len", (2, 3, 4, 8, 9, 16)), shapes[1:3]]
    yield from _code_paths(full, [dtypes, types, keys], heads=2, mask="holes")
    yield from _code_paths([dtypes, shapes, queries], [types], heads=2, mask="holes", kv_len=1030, head_dim=64)


def _gqa_groups() -> Iterator[Case]:
    """Yields decode for each GQA group size in use, since kernels pack a group's heads into the rows of one tile."""
    groups = [{"heads": 2 * group, "kv_heads": 2} for group in families.GROUPS if group <= 8]
    groups += [{"heads": group, "kv_heads": 1} for group in families.GROUPS if group > 8]
    dims, keys = _each("head_dim", (64, 128)), _each("kv_len", families.DECODE_LENGTHS)
    yield from _code_paths([groups, keys, _each("dtype", _HALF)], [dims], batch=1, q_len=1)
    speculation: Axes = {"q_len": 3, "kv_len": 250, "mask": "lower_right", "mask_shape": "qk"}
    training: Axes = {"q_len": 19, "causal": True, "grads": "qkv"}
    yield from _code_paths([groups, [speculation, training]], [_each("dtype", GPU_DTYPES), dims], batch=1)


def _long_keys() -> Iterator[Case]:
    """Yields kv_len just past 2^13 to 2^17, where 16-bit indices and split tables overflow. Few queries save time."""
    maskings: list[Axes] = [
        {},
        {"mask": "padding"},
        {"mask": "left_padding", "mask_type": "additive", "mask_shape": "b11k"},
        {"mask": "holes", "mask_shape": "qk"},
    ]
    fixed: Axes = {"batch": 1, "heads": 1, "head_dim": 64}
    queries, dtypes = _each("q_len", (1, 9)), _each("dtype", _HALF)
    yield from _code_paths([_each("kv_len", (8200, 16400)), maskings], [queries, _each("dtype", GPU_DTYPES)], **fixed)
    yield from _code_paths([_each("kv_len", (33000,)), maskings, queries], [dtypes], **fixed)
    yield from _code_paths([_each("kv_len", (66000,)), maskings[::3], dtypes], [queries], **fixed)
    yield from _code_paths([_each("kv_len", (131100,)), maskings[::3]], [queries, dtypes], **fixed | {"head_dim": 32})
    yield Case.of(**fixed, dtype="fp16", q_len=9, kv_len=32769, mask="padding")
    yield Case.of(**fixed, dtype="bf16", q_len=2, kv_len=33000, grads="qkv")


def _fenced() -> Iterator[Case]:
    """Yields tensors that end where mapped memory ends, with a last tile that is short of rows, keys or features."""
    calls: list[Axes] = [
        {"q_len": 1, "kv_len": 75},
        {"q_len": 67, "causal": True, "grads": "qkv"},
        {"q_len": 19, "kv_len": 136, "mask": "holes", "mask_type": "additive", "grads": "qkv"},
        {"q_len": 19, "kv_len": 80, "mask": "padding", "mask_shape": "b11k", "heads": 4},
    ]
    paths = [_each("dtype", GPU_DTYPES), _each("head_dim", (64, 80, 128)), calls]
    yield from _code_paths(paths, [_LAYOUTS], heads=2, kv_heads=2, fenced=True)


def feature_sweeps() -> Iterator[Case]:
    """Yields the dense cases of the suite `features` that its covering array leaves out."""
    features: list[Axes] = [{"left": 20}, {"softcap": 1.5}, {"alibi": True}, {"sinks": True}, {"lse": True}]
    all_features, half = merged(features), _each("dtype", _HALF)
    small: Axes = {"batch": 1, "heads": 2, "head_dim": 64}
    training: Axes = {**small, "dtype": "fp16", "heads": 4, "kv_heads": 2, "q_len": 40, "kv_len": 75}
    for count in range(1, len(features) + 1):
        for axes in map(merged, itertools.combinations(features, count)):
            yield Case.of(**training, **axes, causal=count % 2 == 1, grads="qkvs" if "sinks" in axes else "qkv")
    # A window ends on either side of a tile's edge, or beyond all keys. With the values `count`, one wrong key shows.
    windows = [(0, 0), (1, 0), (0, 1), (63, 0), (64, 64), (65, 1), (127, 0), (128, -1), (-1, 0), (-1, 64), (500, 500)]
    edges: list[Axes] = [{"left": left, "right": right} for left, right in windows]
    shapes: list[Axes] = [{"q_len": 200, "heads": 1, "grads": "qkv"}, {"q_len": 2, "kv_len": 300, "values": "count"}]
    yield from _code_paths([edges, shapes], [half], **small)
    # Models cap at 30 or 50, which only large scores reach. Far beyond the cap, a tanh made of exp() overflows.
    caps: list[Axes] = [{"values": "large", "scale": 0.5}, {"values": "overflow"}, {"values": "normal"}]
    yield from _code_paths([caps, _each("softcap", (30.0, 50.0))], [half], **small, q_len=70, causal=True, grads="qkv")
    contexts: list[Axes] = [
        {"q_len": 1, "kv_len": 4099, "mask": "left_padding", "mask_shape": "b11k", "left": -1},
        {"q_len": 1, "kv_len": 250, "heads": 16, "kv_heads": 1},
        {"q_len": 33, "heads": 6, "kv_heads": 3, "head_dim": 80},
        {"q_len": 33, "head_dim": 256, "causal": True, "grads": "qkv"},
        {"q_len": 33, "head_dim": 192, "v_dim": 128},
        {"q_len": 33, "kv_len": 70, "mask": "padded_lower", "mask_type": "additive", "mask_fill": "min", "batch": 2},
        {"q_len": 33, "kv_len": 70, "mask": "lower_right", "mask_shape": "qk", "grads": "qkv"},
        {"q_len": 33, "kv_len": 70, "mask": "holes", "mask_type": "additive", "grads": "qkvm"},
        {"q_len": 33, "kv_len": 1},
        {"q_len": 67, "causal": True, "grads": "qkv", "fenced": True},
    ]
    yield from _code_paths([[*features[2:], all_features], contexts], [half], **small)
    # With the query at the end of the keys, a window leaves the first splits of a long decode empty.
    with_sinks = [{"sinks": True}, all_features]
    yield from _code_paths([with_sinks, _each("left", (127, 1000))], [half], **small, q_len=1, kv_len=4099)
    yield from _code_paths([with_sinks], [half], **small | {"heads": 1}, q_len=400, left=40, causal=True)
    yield from grid(**small, dtype="fp16", q_len=33, sinks=True, grads=["s", "vs"])
    yield from grid(**small, **all_features, dtype="fp64", q_len=33, causal=[False, True], grads="qkvs")
