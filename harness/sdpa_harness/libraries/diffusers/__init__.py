"""Describes the kernels behind the entries of diffusers' registry of attention backends."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from sdpa_cases.axes import DTYPES
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends.spec import Support
from sdpa_harness.libraries.registries import FLASH, Kernel, Registry, support_with

_HEAD_DIMS = range(1, 513)


def _sage(precision: str, **fields: Any) -> Kernel:
    support = replace(support_with(precision=precision), dtypes=("fp16", "bf16"), gradients=False)
    return Kernel("SageAttention", replace(support, **fields), "cuda")


def _within_constraints(support: Support, adapter: ModuleType, entry: str) -> Support:
    """Narrows the dtypes and head dims to those that diffusers' constraints accept, so that test cases can use them."""

    def example(dtype: str, size: int) -> torch.Tensor:
        return torch.empty(1, 2, 2, size, dtype=torch_dtype(dtype), device="meta")

    dtypes = adapter.accepted(entry, {dtype: example(dtype, 64) for dtype in support.dtypes or DTYPES})
    sizes = adapter.accepted(entry, {size: example(dtypes[0], size) for size in support.head_dims or _HEAD_DIMS})
    return replace(support, dtypes=dtypes, head_dims=sizes if len(sizes) < len(_HEAD_DIMS) else None)


_FLASH_FORWARD = replace(FLASH, support=replace(FLASH.support, gradients=False))
_KERNELS = {
    "native": Kernel("torch's own choice", sdpa="default"),
    "_native_math": Kernel("torch's unfused kernel", sdpa="math"),
    "_native_flash": Kernel("torch's flash kernel, or its fused CPU kernel", sdpa="flash"),
    "_native_efficient": Kernel("torch's memory-efficient kernel", sdpa="efficient"),
    "_native_cudnn": Kernel("cuDNN attention", sdpa="cudnn"),
    "_native_npu": Kernel("Ascend's npu_fusion_attention", support_with(empty_rows="undefined"), "npu"),
    "_native_xla": Kernel("torch_xla's flash attention", device="xla"),
    "flex": Kernel("flex_attention, not compiled", label="flex-eager"),
    "xformers": Kernel("xformers", support_with(empty_rows="undefined"), "gpu", may_reach_torch=True),
    "sage_blackwell.*": replace(_sage("fp8"), why_uncheckable="multiplies in FP4, for which there is no budget"),
    # These cast a bf16 V to fp16, so they have the range of a kernel that multiplies in fp16.
    "sage_varlen|_sage_.*_pv_fp16.*": _sage("int8", limits=(support_with(precision="fp16").unsupported,)),
    # diffusers passes any other call to torch's SDPA, where the error tolerance for fp8 would accept almost anything.
    "aiter_sage_hub": _sage("fp8", dtypes=("bf16",), head_dims=(128,), masks=(), gqa=False, equal_lengths=True),
    "_?sage.*": _sage("fp8"),  # These multiply the weights and V in fp8 on a GPU that can.
    "flash|flash_varlen": replace(FLASH, is_flash_attn=True),
    "_flash_3": _FLASH_FORWARD,  # diffusers wraps it in an operator that has no backward.
    "_?flash.*": FLASH,
    "aiter_fa2_hub": replace(_FLASH_FORWARD, what="aiter's FlashAttention", device="cuda"),
    "aiter.*": replace(FLASH, what="aiter's FlashAttention", device="cuda"),
    ".*": Kernel(""),
}
REGISTRY = Registry("diffusers", _KERNELS, _within_constraints)
