"""Generates the suite `smoke`, which is the quick default."""

from collections.abc import Iterator

from sdpa_cases.axes import DTYPES
from sdpa_cases.case import Case, grid
from sdpa_cases.suites import families
from sdpa_cases.suites.families import ADDITIVE_HOLES, MODEL_LAYOUTS, STRIDED_LAYOUTS, Axes, crossed, each_tensor_in


def smoke() -> Iterator[Case]:
    """Each layout, mask shape, kind of values and flag at least once, at small sizes."""
    # These have more than one block of keys, since a stride fault can spare the first.
    yield from crossed(MODEL_LAYOUTS, dtype="fp32", q_len=133, heads=2, head_dim=32)
    yield from crossed(MODEL_LAYOUTS, dtype="fp16", q_len=72, heads=2, head_dim=64, causal=True, grads="qkv")
    yield from crossed(MODEL_LAYOUTS, dtype="bf16", q_len=19, kv_len=261, heads=4, kv_heads=2, grads="qkv")
    padding: Axes = {"mask": "padding", "mask_type": "additive", "mask_shape": "b1qk", "mask_fill": "min"}
    yield Case.of(**families.MODERNBERT, **padding, q_len=264, heads=2, head_dim=64)
    yield from each_tensor_in(STRIDED_LAYOUTS, dtype="fp16", q_len=24, kv_len=72)
    yield from each_tensor_in(STRIDED_LAYOUTS, **ADDITIVE_HOLES, dtype="bf16", q_len=24, kv_len=72, grads="qkv")
    yield from crossed(families.BROADCASTS, dtype="fp16", kv_len=40, grads="qkv")

    yield from crossed(families.MASK_BROADCASTS, **ADDITIVE_HOLES, dtype="fp32", q_len=9, kv_len=40)
    yield from grid(dtype="bf16", q_len=9, kv_len=40, mask="dead_rows", mask_shape=families.MASK_SHAPES)
    yield from crossed(families.MODEL_MASKS, dtype="fp16", q_len=70, grads="qkv")
    yield from crossed(families.MODEL_MASKS, dtype="bf16", q_len=33, kv_len=70, mask_type="additive")
    fills = ["-inf", "min", "-1e9", "-1e4"]
    yield from grid(kv_len=40, mask="dead_rows", mask_type="additive", mask_fill=fills, grads=["", "qkv"])
    yield from grid(dtype=["fp16", "fp64"], kv_len=40, mask="holes", mask_type=["additive", "fp32"])

    yield from grid(dtype=list(DTYPES), q_len=[1, 33, 70], kv_len=33, causal=[False, True], grads="qkv")
    yield from grid(dtype="bf16", heads=4, kv_heads=[1, 2], q_len=[1, 40], kv_len=40, grads=["", "qkv"])
    yield from grid(dtype=["fp16", "fp32"], kv_len=40, v_dim=[8, 32], grads=["", "qkv"])
    yield from grid(dtype=["fp16", "fp32"], q_len=32, scale=[1, 0.05, 0, -0.5], causal=[False, True])
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=5, kv_len=[1, 3, 600], head_dim=[8, 128], grads="qkv")
    yield from grid(dtype="fp16", batch=1, heads=2, q_len=5, kv_len=1025, head_dim=[20, 256], grads="qkv")
    yield Case.of(dtype="fp16", heads=4, kv_heads=2, kv_len=40, mask="holes", grads="qkv")
    window: Axes = {"mask": "window", "window": 5, "mask_shape": "qk"}
    yield Case.of(**window, dtype="bf16", heads=1, q_len=192, values="negative", grads="qkv")

    sizes: Axes = {"heads": 2, "q_len": 40, "kv_len": 140, "head_dim": 32}
    yield from families.hard_values("fp16", **sizes, causal=True)
    yield from families.also_without_gradients(families.hard_values("bf16", **sizes, grads="qkv"))
    values = ["count", "pick", "negative", "offset"]
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=8, kv_len=4099, head_dim=64, values=values)
    yield from grid(**ADDITIVE_HOLES, dtype="bf16", kv_len=40, mask_shape=["bhqk", "1h1k"], grads="qkvm")
    yield from grid(dtype="fp16", q_len=72, head_dim=64, dropout=0.25, causal=[False, True], grads=["", "qkv"])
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

    yield from each_tensor_in(["misaligned"], dtype="fp16", kv_len=40)
    yield Case.of(dtype="fp16", kv_len=40, v_layout="odd_rows", grads="qkv")
    yield from each_tensor_in(["misaligned"], **ADDITIVE_HOLES, dtype="bf16", kv_len=40, grads="qkv")
