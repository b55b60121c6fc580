"""Runs the Pallas attention kernels that ship with JAX on torch tensors. On a CPU, Pallas interprets them."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU's memory from torch.

import jax
import torch
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.gpu import attention as gpu_attention
from jax.experimental.pallas.ops.tpu import flash_attention as tpu_attention
from jax.experimental.pallas.ops.tpu import splash_attention
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sdpa_harness.libraries import refusals

Arrays = dict[str, Any]
Kernel = Callable[..., tuple[Any, ...]]  # It returns the output, and then the log-sum-exp if `lse` is set.
Settings = tuple[tuple[str, Any], ...]


def _gpu_kernel(arrays: Arrays, *, lse: bool, scale: float, causal: bool, interpret: bool) -> tuple[Any, ...]:
    q, k, v = (arrays[name].swapaxes(1, 2) for name in "qkv")
    found = gpu_attention.mha(q, k, v, None, scale, causal, interpret=interpret, return_residuals=lse)
    # Its residual is a logarithm to base 2.
    return (found[0].swapaxes(1, 2), found[1] * math.log(2)) if lse else (found.swapaxes(1, 2),)


def _tpu_kernel(arrays: Arrays, *, lse: bool, scale: float, causal: bool) -> tuple[Any, ...]:
    return (tpu_attention.flash_attention(*(arrays[name] for name in "qkv"), causal=causal, sm_scale=scale),)


def _splash_kernel(
    arrays: Arrays, *, lse: bool, scale: float, masks: tuple[Any, ...], softcap: float
) -> tuple[Any, ...]:
    """It has no batch dim, and its mask is part of the program. `masks` has one for each item, or one for all."""

    def attend(mask: Any, item: list[Any]) -> tuple[Any, ...]:
        kernel = splash_attention.make_splash_mha_single_device(
            mask, save_residuals=lse, attn_logits_soft_cap=softcap or None, interpret=True
        )
        q, k, v = item
        q = (q.astype("float32") * scale).astype(q.dtype)  # It leaves the scale to its caller.
        found = kernel(q, k, v, sinks=arrays.get("sinks"))
        return (found[0], found[1][0]) if lse else (found,)

    if len(masks) == 1:
        return tuple(jax.lax.map(functools.partial(attend, masks[0]), [arrays[name] for name in "qkv"]))
    items = (attend(mask, [arrays[name][at] for name in "qkv"]) for at, mask in enumerate(masks))
    return tuple(map(jax.numpy.stack, zip(*items, strict=True)))


def _splash_masks(
    heads: int, shape: tuple[int, int], mask: Tensor | None, causal: bool, window: tuple[int, int]
) -> tuple[Any, ...]:
    if max(window) >= 0:
        left, right = (None if size < 0 else size for size in window)
        pattern = splash_attention.LocalMask(shape, (left, 0 if causal else right), 0)
    else:
        pattern = (splash_attention.CausalMask if causal else splash_attention.FullMask)(shape)
    if mask is None:
        return (splash_attention.MultiHeadMask((pattern,) * heads),)
    items = torch.broadcast_tensors(mask, mask.new_empty(1, heads, *shape))[0].numpy() & pattern[:, :]
    return tuple(splash_attention.MultiHeadMask(tuple(map(splash_attention.NumpyMask, item))) for item in items)


@functools.lru_cache(maxsize=64)
def _functions(kernel: Kernel, settings: Settings) -> tuple[Any, Any]:
    """Returns the jitted forward and backward. No kernel can be differentiated while it returns its log-sum-exp."""
    forward = functools.partial(kernel, **dict(settings))

    def backward(learned: Arrays, fixed: Arrays, grad_out: Any) -> Any:
        return jax.vjp(lambda each: forward(each | fixed, lse=False)[0], learned)[1](grad_out)[0]

    return jax.jit(forward), jax.jit(backward)


@contextlib.contextmanager
def _calling(kernel: Kernel) -> Iterator[None]:
    # This kernel alone has no argument that asks for the interpreter.
    interpreted = tpu.force_tpu_interpret_mode(True) if kernel is _tpu_kernel else contextlib.nullcontext()
    # The kernels index with 32 bits, whatever the process has set. On a GPU, float32 would be multiplied in TF32.
    with refusals.declining("jax"), interpreted, jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def _array(tensor: Tensor) -> Any:
    return jax.dlpack.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))


def _tensor(array: Any) -> Tensor:
    return from_dlpack(array.block_until_ready()).clone()


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, settings: Settings, names: list[str], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel, ctx.settings, ctx.arrays = kernel, settings, dict(zip(names, map(_array, tensors), strict=True))
        with _calling(kernel):
            outputs = tuple(map(_tensor, _functions(kernel, settings)[0](ctx.arrays)))
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        needed = dict(zip(ctx.arrays, ctx.needs_input_grad[3:], strict=True))
        learned = {name: each for name, each in ctx.arrays.items() if needed[name]}
        fixed = {name: each for name, each in ctx.arrays.items() if not needed[name]}
        with _calling(ctx.kernel):
            gradients = _functions(ctx.kernel, ctx.settings)[1](learned, fixed, _array(grad_out))
        return None, None, None, *(_tensor(gradients[name]) if needed[name] else None for name in ctx.arrays)


def _attend(
    kernel: Kernel, tensors: dict[str, Tensor], report: dict[str, Any] | None, scale: float | None, **settings: Any
) -> Any:
    ({} if report is None else report)["kernel"] = "pallas-interpreter" if tensors["q"].is_cpu else "pallas"
    settings["scale"] = tensors["q"].shape[3] ** -0.5 if scale is None else scale
    outputs = _Bridge.apply(kernel, tuple(settings.items()), list(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return outputs if settings["lse"] else outputs[0]


def gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    report: dict[str, Any] | None = None,
) -> Any:
    tensors = {"q": query, "k": key, "v": value}
    return _attend(_gpu_kernel, tensors, report, scale, lse=return_lse, causal=is_causal, interpret=query.is_cpu)


def tpu_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    report: dict[str, Any] | None = None,
) -> Any:
    return _attend(_tpu_kernel, {"q": query, "k": key, "v": value}, report, scale, lse=False, causal=is_causal)


def splash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    report: dict[str, Any] | None = None,
) -> Any:
    tensors = {"q": query, "k": key, "v": value} | ({} if sinks is None else {"sinks": sinks})
    masks = _splash_masks(query.shape[1], (query.shape[2], key.shape[2]), attn_mask, is_causal, window_size)
    return _attend(_splash_kernel, tensors, report, scale, lse=return_lse, masks=masks, softcap=softcap)
