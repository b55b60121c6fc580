import itertools
from collections.abc import Iterator

from sdpa_cases.case import Case, grid
from sdpa_cases.coverage import arrays
from sdpa_cases.suites import edges, families, sweeps
from sdpa_cases.suites.mixtures import mixtures
from sdpa_cases.suites.pr import pr
from sdpa_cases.suites.regressions import regressions


def nightly() -> Iterator[Case]:
    """All of pr and regressions, all triples of the axes that interact, and all pairs with misaligned layouts."""
    yield from pr()
    yield from regressions()
    yield from arrays.TRIPLES.cases()
    yield from arrays.MISALIGNED_PAIRS.cases()
    yield from mixtures(400)
    yield from sweeps.model_layouts_by_length()
    yield from sweeps.masks_by_dtype(("fp16", "bf16", "fp32"))
    yield from edges.each_length(dtype="fp16", head_dim=128, causal=True, grads="qkv")
    yield from edges.each_length(dtype="fp32", head_dim=32, mask="holes", mask_type="additive", grads="qkv")
    unusual = (edges.coinciding_sizes, edges.stated_strides, edges.empty_tensors, edges.causal_biases, edges.low_ranks)
    for family, dtype in itertools.product(unusual, ("fp16", "bf16", "fp32", "fp64")):
        yield from family(dtype=dtype)
    yield from edges.model_sized(dtype="fp16")
    yield from families.model_layouts(dtype="bf16", batch=1, heads=32, kv_heads=8, q_len=1, kv_len=2049, head_dim=128)
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=[704, 1023, 1024], head_dim=64, causal=True, grads="qkv")
