import itertools
from collections.abc import Iterator

from sdpa_cases.case import Case, grid
from sdpa_cases.problem import DTYPES
from sdpa_cases.suites import families
from sdpa_cases.suites.smoke import smoke

_GPU_DTYPES = ("fp16", "bf16", "fp32")
_LENGTHS = ((1, 257), (62, 62), (64, 192), (129, 97), (128, 128), (261, 300), (33, 1023))


def pr() -> Iterator[Case]:
    """All of smoke, then its sweeps across dtypes, lengths around tile edges, and model-sized heads."""
    yield from smoke()
    for dtype, (q_len, kv_len), causal in itertools.product(_GPU_DTYPES, _LENGTHS, (False, True)):
        yield from families.model_layouts(
            dtype=dtype, heads=2, q_len=q_len, kv_len=kv_len, head_dim=64, causal=causal, grads="qkv"
        )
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
    for dtype, mask_type in itertools.product(_GPU_DTYPES, ("bool", "additive")):
        yield from families.mask_broadcasts(
            dtype=dtype, q_len=35, kv_len=72, mask="dead_rows", mask_type=mask_type, grads="qkv"
        )
        for q_len, kv_len in ((192, 192), (20, 361), (140, 70)):
            yield from families.model_masks(
                dtype=dtype, heads=4, q_len=q_len, kv_len=kv_len, mask_type=mask_type, grads="qkv"
            )
        yield from families.model_masks(dtype=dtype, heads=4, kv_heads=2, kv_len=640, mask_type=mask_type)
    for dtype, fill in itertools.product(DTYPES, ("min", "-1e4")):
        yield from families.model_masks(dtype=dtype, q_len=72, mask_type="additive", mask_fill=fill, grads="qkv")
    for dtype in ("fp16", "bf16"):
        yield from families.model_layouts(
            dtype=dtype, batch=1, heads=32, kv_heads=8, q_len=1, kv_len=2049, head_dim=128
        )
