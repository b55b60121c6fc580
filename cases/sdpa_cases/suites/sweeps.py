"""Generates sweeps that vary one thing at a time and keep the rest plain, so that a failure shows its own cause."""

import itertools
from collections.abc import Iterator, Sequence

from sdpa_cases.axes import DTYPES
from sdpa_cases.case import Case, grid
from sdpa_cases.suites import families

_GPU_DTYPES = ("fp16", "bf16", "fp32")
_LENGTHS = ((1, 257), (62, 62), (64, 192), (129, 97), (128, 128), (261, 300), (33, 1023))


def head_dims() -> Iterator[Case]:
    """Yields ragged lengths, causal masks and a strided V for each head dim and dtype, as each has its own kernel."""
    for dtype, head_dim in itertools.product(("fp16", "bf16"), (32, 64, 96, 128, 256)):
        axes: families.Axes = {"dtype": dtype, "batch": 1, "heads": 2, "head_dim": head_dim, "grads": "qkv"}
        for q_len, kv_len in ((65, 129), (130, 63)):
            yield from grid(**axes, **families.MODERNBERT, q_len=q_len, kv_len=kv_len, causal=[False, True])
        yield from grid(**axes, q_len=33, kv_len=72, values=["overflow", "negative"])


def values() -> Iterator[Case]:
    for dtype in DTYPES:
        axes: families.Axes = {"dtype": dtype, "heads": 2, "head_dim": 64, "grads": "qkv"}
        yield from families.hard_values(**axes, q_len=67, kv_len=261)
        yield from families.hard_values(**axes, q_len=133, causal=True)
        yield from families.hard_values(**axes, q_len=64, kv_len=192, mask="holes", mask_shape="b1qk")
        yield from families.hard_values(
            **axes, q_len=20, kv_len=136, mask="left_padding", mask_type="additive", mask_shape="b11k"
        )
        # The products exceed fp16's range, first with ordinary logits, and then with logits that exceed it too.
        yield from grid(**axes, q_len=40, kv_len=72, values="overflow", scale=[2.0**-19, 1])
        yield from grid(
            **axes, batch=1, q_len=32, kv_len=[1025, 4099], values=["normal", "negative", "offset", "count", "pick"]
        )
    for dtype in ("fp16", "bf16"):
        yield from grid(dtype=dtype, batch=1, heads=1, q_len=[1, 3], kv_len=[4096, 8193], head_dim=128, values="count")
        yield Case.of(dtype=dtype, batch=1, heads=1, q_len=1030, head_dim=64, causal=True, values="count", grads="qkv")
        yield Case.of(dtype=dtype, batch=1, heads=1, q_len=1030, kv_len=72, head_dim=64, grads="qkv")
    # Each of four thousand keys carries half of some row's weight, in the forward and in the backward.
    yield Case.of(dtype="bf16", batch=1, heads=1, q_len=2050, kv_len=4099, head_dim=128, values="pair", grads="qkv")


def dropout() -> Iterator[Case]:
    for dtype in _GPU_DTYPES:
        axes: families.Axes = {"dtype": dtype, "head_dim": 64, "grads": "qkv"}
        yield from grid(**axes, q_len=136, kv_len=200, dropout=[0.125, 0.5])
        yield Case.of(**axes, q_len=70, heads=4, kv_heads=2, causal=True, dropout=0.25, **families.MODERNBERT)
        yield Case.of(**axes, q_len=40, kv_len=72, mask="padding", mask_shape="b11k", dropout=0.1)


def model_layouts_by_length() -> Iterator[Case]:
    for dtype, (q_len, kv_len), causal in itertools.product(_GPU_DTYPES, _LENGTHS, (False, True)):
        yield from families.model_layouts(
            dtype=dtype, heads=2, q_len=q_len, kv_len=kv_len, head_dim=64, causal=causal, grads="qkv"
        )


def layouts_and_sizes() -> Iterator[Case]:
    for dtype in DTYPES:
        yield from families.one_strided_tensor(dtype=dtype, q_len=136, head_dim=32, causal=True, grads="qkv")
        yield from families.one_strided_tensor(
            dtype=dtype, q_len=40, kv_len=264, mask="holes", mask_type="additive", grads="qkv"
        )
        yield from families.broadcasts(dtype=dtype, q_len=65, kv_len=136, grads="qkv")
        yield from families.broadcasts(dtype=dtype, q_len=1, kv_len=72, causal=True)
        yield from grid(
            dtype=dtype, heads=8, kv_heads=[1, 2], q_len=[1, 65], kv_len=[65, 300], causal=[False, True], grads="qkv"
        )
        yield from grid(dtype=dtype, q_len=35, kv_len=67, head_dim=[1, 4, 20, 40, 96, 128, 256], grads=["", "qkv"])
        yield from grid(
            dtype=dtype, q_len=35, kv_len=67, head_dim=64, v_dim=[8, 128], causal=[False, True], grads="qkv"
        )
        yield from grid(dtype=dtype, q_len=67, scale=[1, 0.02, 0, -0.5], causal=[False, True], grads="qkv")
        yield from grid(dtype=dtype, q_len=35, kv_len=67, grads=["q", "k", "v"])


def masks_by_dtype(dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype, mask_type in itertools.product(dtypes, ("bool", "additive")):
        yield from families.mask_broadcasts(
            dtype=dtype, q_len=35, kv_len=72, mask="dead_rows", mask_type=mask_type, grads="qkv"
        )
        for q_len, kv_len in ((192, 192), (20, 361), (140, 70)):
            yield from families.model_masks(
                dtype=dtype, heads=4, q_len=q_len, kv_len=kv_len, mask_type=mask_type, grads="qkv"
            )
        yield from grid(
            dtype=dtype,
            heads=8,
            kv_heads=[1, 2],
            kv_len=72,
            mask="holes",
            mask_type=mask_type,
            mask_shape=["bhqk", "1h1k", "b1qk"],
            grads="qkv",
        )
        yield from families.model_masks(dtype=dtype, heads=4, kv_heads=2, kv_len=640, mask_type=mask_type)


def mask_fills_and_gradients() -> Iterator[Case]:
    for dtype, fill in itertools.product(DTYPES, ("min", "-1e4")):
        yield from families.model_masks(dtype=dtype, q_len=72, mask_type="additive", mask_fill=fill, grads="qkv")
    learned_bias: families.Axes = {"q_len": 35, "mask": "dead_rows", "mask_type": "additive", "grads": ["qkvm", "m"]}
    yield from grid(**learned_bias, dtype=list(DTYPES), kv_len=133, mask_shape=["bhqk", "1hqk", "b11k", "qk"])
    yield from grid(**learned_bias, dtype=list(DTYPES), kv_len=72, mask_shape=["1hqk", "b11k"], mask_layout="expanded")
