from collections.abc import Iterator

from sdpa_cases.case import Case, grid
from sdpa_cases.coverage import arrays
from sdpa_cases.suites import edges, families, sweeps
from sdpa_cases.suites.smoke import smoke


def pr() -> Iterator[Case]:
    """All of smoke, all pairs of axes for each kernel, long rows, model sizes, and unusual and invalid calls."""
    yield from smoke()
    yield from arrays.PAIRS.cases()
    yield from sweeps.layouts_and_sizes()
    yield from sweeps.masks_by_dtype(("bf16",))
    yield from sweeps.mask_fills_and_gradients()
    yield from families.also_without_gradients([*sweeps.values(), *sweeps.dropout(), *sweeps.head_dims()])
    yield from grid(dtype=["fp16", "bf16", "fp32"], q_len=[1, 5], kv_len=[1, 2, 7], head_dim=[8, 16, 32], grads="qkv")
    yield from families.after_a_similar_call(dtype="bf16", q_len=45, kv_len=136, head_dim=64, grads="qkv")
    yield from families.after_a_similar_call(dtype="fp32", q_len=49, kv_len=136, head_dim=64, grads="qkv")

    yield from edges.each_length(dtype="bf16", head_dim=64, grads="qkv")
    yield from edges.coinciding_sizes(dtype="bf16")
    yield from edges.stated_strides(dtype="fp16")
    yield from edges.empty_tensors(dtype="fp16")
    yield from edges.causal_biases(dtype="bf16")
    yield from edges.low_ranks(dtype="fp32")
    yield from edges.just_outside()
    yield from edges.model_sized(dtype="bf16")
    yield from families.invalid_calls(dtype="fp16", kv_len=40)
