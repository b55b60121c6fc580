"""Runs the public functions of the flash-attn package. On a CPU, its Triton kernels run in Triton's interpreter."""

import functools
import importlib
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.libraries import refusals, triton_interpreter

_SPARE_SLOTS = 64  # A cache that is built here has room for more tokens, as an engine's has.


class _AsIfOnGpu(Tensor):
    is_cuda = True


@functools.cache
def _interpreted() -> Any:
    triton_interpreter.enable()
    triton_interpreter.check_addresses("flash_attn")
    os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] = "TRUE"
    package = importlib.import_module("flash_attn.flash_attn_interface")
    # The package registers its operators, and accepts slopes, only for tensors on a GPU.
    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        operator = getattr(package, f"_flash_attn_{name}")
        operator.register_kernel("cpu")(operator._init_fn)
    settings = package.flash_attn_gpu.MetaData
    need_alibi = settings.need_alibi
    settings.need_alibi = lambda self, slopes, *sizes: need_alibi(self, slopes.as_subclass(_AsIfOnGpu), *sizes)
    return package


def _package(device: torch.device) -> Any:
    return _interpreted() if device.type == "cpu" else importlib.import_module("flash_attn.flash_attn_interface")


def kernel_name(device: torch.device) -> str:
    if not getattr(_package(device), "USE_TRITON_ROCM", False):
        return "flash-attn"
    return "triton-interpreter" if device.type == "cpu" else "triton"


def _for_each_row(slopes: Tensor | None, rows: int) -> Tensor | None:
    """Expands ALiBi slopes to (rows, heads). The package also documents (heads,), but its Triton kernels lack that."""
    return None if slopes is None else slopes.expand(rows, -1)


def dense(query: Tensor, key: Tensor, value: Tensor, return_lse: bool = False, **options: Any) -> Any:
    """The package has the same names for `dropout_p`, `window_size` and `softcap`."""
    options.pop("enable_gqa", None)  # flash-attn infers GQA from the shapes.
    options["softmax_scale"], options["causal"] = options.pop("scale", None), options.pop("is_causal", False)
    options["alibi_slopes"] = _for_each_row(options.get("alibi_slopes"), len(query))
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    with refusals.declining("flash-attn"):
        found = _package(query.device).flash_attn_func(q, k, v, **options, return_attn_probs=return_lse)
    out: Tensor = (found[0] if return_lse else found).transpose(1, 2)
    return (out, found[1]) if return_lse else out


def _options(batch: Any, features: dict[str, Any]) -> dict[str, Any]:
    return {
        "softmax_scale": batch.scale,
        "causal": batch.causal,
        "window_size": (-1, -1) if batch.window is None else (batch.window, 0),
        "softcap": batch.softcap or 0.0,
        "alibi_slopes": _for_each_row(features.get("alibi_slopes"), len(batch.kv_lens)),
        "block_table": batch.block_table,
    }


def varlen(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, **features: Any) -> Any:
    key_start, return_lse = batch.key_start, features.get("return_lse", False)
    if batch.block_table is not None:
        if kernel_name(query.device).startswith("triton"):  # These raise an unexplained error on a paged cache.
            raise NotImplementedError("its Triton kernels take no paged cache")
        key_start = F.pad(batch.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))  # flash-attn needs cumulative lengths.
    with refusals.declining("flash-attn"):
        found = _package(query.device).flash_attn_varlen_func(
            *(query, key, value, batch.query_start, key_start, batch.max_queries, batch.max_keys),
            **_options(batch, features),
            return_attn_probs=return_lse,
        )
    out.copy_(found[0] if return_lse else found)
    return found[1].T if return_lse else None  # The log-sum-exp is documented as (heads, tokens).


def _cache(keys: Tensor, batch: Any) -> Tensor:
    """Returns a paged cache as it is, and packed keys as (rows, slots, KV heads, features)."""
    if batch.block_table is not None:
        return keys
    if len(batch.kv_lens) == 1:
        return keys[None]
    slot = torch.arange(batch.max_keys + _SPARE_SLOTS, device=keys.device)
    return keys[(batch.key_start[:-1, None] + torch.minimum(slot, batch.kv_lens[:, None] - 1)).clamp(min=0)]


def kvcache(query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Any, **features: Any) -> Any:
    """All rows need the same number of queries, so shorter rows are left-padded, which keeps their causal diagonal."""
    width, ends = batch.max_queries, batch.query_start[1:].long()
    place, token = (torch.arange(size, device=query.device) for size in (width, len(query)))
    padded = query[(ends[:, None] - width + place).clamp(min=0)]
    with refusals.declining("flash-attn"):
        found, lse = _package(query.device).flash_attn_with_kvcache(
            *(padded, _cache(key, batch), _cache(value, batch)),
            cache_seqlens=batch.kv_lens,
            **_options(batch, features),
            return_softmax_lse=True,
        )
    row = torch.searchsorted(ends, token, right=True).clamp(max=len(ends) - 1)
    column = (token - ends[row] + width).clamp(max=width - 1)
    out.copy_(found[row, column])
    if not features.get("return_lse"):
        return None
    # A log-sum-exp without the documented shape is returned unchanged, so that the caller reports it.
    is_as_documented = lse.shape == (len(ends), query.shape[1], width)
    return lse[row, :, column] if is_as_documented else lse
