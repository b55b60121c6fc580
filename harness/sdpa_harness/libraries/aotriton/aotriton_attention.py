"""Runs AOTriton's Triton source, which is torch's attention on ROCm, from the checkout in SDPA_HARNESS_AOTRITON.

The kernels come from the checkout. The launch code here imitates AOTriton's and torch's host code. The kernels run in
Triton's interpreter on every machine, since this launch code has not been shown to work with Triton's compiler.
"""

import functools
import importlib
import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.libraries import triton_interpreter

VARIABLE = "SDPA_HARNESS_AOTRITON"
_FOLDERS = ("modules/flash/kernel", "tritonsrc", ".")  # The kernels moved in 0.13b.
_COMPILED_HEAD_DIMS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 512)
# AOTriton picks its tiles of queries and keys from a tuning table. These are among its candidates.
_FORWARD_TILE, _FLOAT32_TILE, _BACKWARD_TILE, _DELTA_ROWS = (64, 32), (32, 32), (32, 32), 128
_WINDOWED, _TOP_LEFT = 3, -2147483647  # AOTriton's host code expresses is_causal as a window with these bounds.
_COMPUTE_UNITS, _PROGRAMS_PER_UNIT = 80, 2
# Parameters with these words belong to features that stay off: dropout, packed sequences, ALiBi and int8.
_UNUSED = ("philox", "dropout", "encoded", "seqlens", "seq_strides", "alibi", "int8", "descale", "p_scale")


def source_folder() -> Path | None:
    checkout = os.environ.get(VARIABLE)
    folders = [Path(checkout).expanduser() / folder for folder in _FOLDERS] if checkout else []
    return next((folder.resolve() for folder in folders if (folder / "fwd_kernel.py").is_file()), None)


@functools.cache
def _kernels() -> Any:
    if (folder := source_folder()) is None:
        raise RuntimeError(f"set {VARIABLE} to a checkout of ROCm/aotriton")
    triton_interpreter.enable()
    # AOTriton's modules import each other by bare names, such as `dropout`, which must not clash with a user's modules.
    names = {path.stem for path in folder.glob("*.py")}
    hidden = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    path, writes = sys.path, sys.dont_write_bytecode
    sys.path, sys.dont_write_bytecode = [str(folder), *path], True
    try:
        return importlib.import_module("flash")
    finally:
        sys.path, sys.dont_write_bytecode = path, writes
        for name in names & sys.modules.keys():
            del sys.modules[name]
        sys.modules.update(hidden)


def _launch(name: str, grid: tuple[int, ...], tile: tuple[int, int], **values: Any) -> None:
    """Fills in the kernel's parameters by name, which works across releases. `stride_dkn` is a stride of `dk`."""
    kernel = getattr(_kernels(), name)
    values |= {"block_m": tile[0], "block_n": tile[1], "out": values["o"]}
    strides = {name: iter(each.stride()) for name, each in values.items() if isinstance(each, Tensor)}

    def argument(name: str) -> Any:
        if name.startswith("stride_"):
            return next(strides.get(name.removeprefix("stride_")[:-1], iter([0])))
        if name not in values and not any(word in name for word in _UNUSED):
            raise NotImplementedError(f"this checkout's kernel has a parameter that is not known here: {name}")
        return values.get(name, 0)

    kernel[grid](*(argument(name.lower()) for name in kernel.arg_names))


def _arguments(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> dict[str, Any]:
    batch, heads, q_len, head_dim = q.shape
    compiled = next(size for size in _COMPILED_HEAD_DIMS if size >= max(head_dim, v.shape[3]))
    return {
        **{"q": q, "k": k, "v": v, "b": bias, "a": None, "sm_scale": scale, "bias_type": int(bias is not None)},
        **{"batch": batch, "num_head_q": heads, "num_head_k": k.shape[1], "max_seqlen_k": k.shape[2]},
        **dict.fromkeys(("seqlen_q", "max_seqlen_q"), q_len),
        **{"head_dim": head_dim, "hdim_qk": head_dim, "hdim_vo": v.shape[3]},
        **{"block_dmodel": compiled, "d_head": compiled, "padded_head": compiled != min(head_dim, v.shape[3])},
        **{"causal_type": _WINDOWED * causal, "window_left": _TOP_LEFT * causal, "window_right": _TOP_LEFT * causal},
        **{"num_cu": _COMPUTE_UNITS, "grid_cu_multip": _PROGRAMS_PER_UNIT, "num_xcds": 1, "pre_load_v": False},
    }


def _empty_bshd(like: Tensor, features: int) -> Tensor:
    """Allocates a result in (B, S, H, D) order, as torch does."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, features).transpose(1, 2)


def _on_host(tensor: Tensor) -> Tensor:
    """Copies to the CPU with the strides, the offset and the memory between elements, which a faulty kernel reads."""
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return memory.cpu().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
        batch, heads, q_len, _ = q.shape
        device = q.device
        q, k, v = map(_on_host, (q, k, v))
        bias = None if bias is None else _on_host(bias)
        out, lse = _empty_bshd(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)
        tile = _FLOAT32_TILE if q.dtype == torch.float32 else _FORWARD_TILE
        tiles = math.ceil(q_len / tile[0])
        # The causal kernel is persistent: its programs get their tiles from a counter.
        grid = (min(_COMPUTE_UNITS * _PROGRAMS_PER_UNIT, tiles * heads * batch),) if causal else (tiles, heads, batch)
        persistent = {"persistent_type": 2 * causal, "persistent_atomic_counter": q.new_zeros(1, dtype=torch.int32)}
        _launch("attn_fwd", grid, tile, **_arguments(q, k, v, bias, causal, scale), **persistent, o=out, l=lse)
        ctx.save_for_backward(q, k, v, bias, out, lse)
        ctx.options = causal, scale
        return out.to(device)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        device = grad_out.device
        q, k, v, bias, out, lse = ctx.saved_tensors
        (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = q.shape, k.shape
        gradients = {name: _empty_bshd(each, each.shape[3]) for name, each in (("dq", q), ("dk", k), ("dv", v))}
        # Strides of 0 tell the kernel not to write the bias's gradient.
        dbias = q.new_empty(bias.shape) if ctx.needs_input_grad[3] else q.new_empty(1).as_strided([1] * 4, [0] * 4)
        delta, grad_out = torch.empty_like(lse), _empty_bshd(out, out.shape[3]).copy_(grad_out)
        values = _arguments(q, k, v, bias, *ctx.options) | gradients
        values |= {"o": out, "l": lse, "db": dbias, "do": grad_out, "d": delta, "delta": delta}
        _launch("bwd_preprocess", (math.ceil(q_len / _DELTA_ROWS), heads, batch), (_DELTA_ROWS, 0), **values)
        tile = _BACKWARD_TILE
        _launch("bwd_kernel_dk_dv", (math.ceil(kv_len / tile[1]), kv_heads, batch), tile, **values)
        _launch("bwd_kernel_dq", (math.ceil(q_len / tile[0]), heads, batch), tile, **values)
        dq, dk, dv = (each.to(device) for each in gradients.values())
        return dq, dk, dv, dbias.to(device) if ctx.needs_input_grad[3] else None, None, None


def _bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Converts a mask as torch does: additive in Q's dtype, with aligned rows, in the shape of the scores."""
    if mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    if any(stride % 8 for stride in mask.stride()[:-1]):
        mask = F.pad(mask, (0, 8 - keys % 8))[..., :keys]
    return mask.expand(*query.shape[:3], keys)


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Runs AOTriton's attention. Raises NotImplementedError for calls that torch would not send to AOTriton."""
    sizes = query.shape[3], value.shape[3]
    if sizes[0] != sizes[1] and "Hdim_vo" not in _kernels().attn_fwd.arg_names:
        raise NotImplementedError("before 0.12b, V must have Q's head dim")
    if any(size * query.element_size() % 16 or size > _COMPILED_HEAD_DIMS[-1] for size in sizes):
        raise NotImplementedError("a head dim must be a multiple of 16 bytes, up to 512")
    if any(each.stride(-1) != 1 for each in (query, key, value)):
        raise NotImplementedError("the last dim must have the stride 1")
    if attn_mask is not None:
        if key.shape[1] != query.shape[1]:
            raise NotImplementedError("torch sends GQA here only without a mask")
        if attn_mask.dtype not in (torch.bool, query.dtype):
            raise NotImplementedError("a mask must be bool or of Q's dtype")
        if attn_mask.stride(-1) != 1 or attn_mask.shape[-1] != key.shape[2]:
            raise NotImplementedError("a mask needs all keys, with the stride 1")
    bias = None if attn_mask is None else _bias(attn_mask, query, key.shape[2])
    is_causal = options.get("is_causal", False)
    scale = sizes[0] ** -0.5 if options.get("scale") is None else float(options["scale"])
    out: Tensor = _Attention.apply(query, key, value, bias, is_causal, scale)  # type: ignore[no-untyped-call]
    return out
