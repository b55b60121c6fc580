"""Runs jax.nn.dot_product_attention and the Pallas kernels on torch tensors. On a CPU, Pallas interprets its kernels.

The Pallas kernels are imported where they are used, since they need a newer JAX than the rest.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU's memory from torch.

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sdpa_harness.libraries import refusals

Arrays = dict[str, Any]  # These have torch's order of dims.
Kernel = Callable[..., tuple[Any, ...]]  # It returns the output, and then the log-sum-exp if `lse` is set.
Settings = tuple[tuple[str, Any], ...]


def _xla_kernel(arrays: Arrays, *, lse: bool = False, key_factor: float | None = None, **options: Any) -> tuple[Any]:
    others = dict(arrays)
    q, k, v = (others.pop(name).swapaxes(1, 2) for name in "qkv")
    with jax.default_matmul_precision("highest"):  # On a GPU, XLA would multiply float32 in TF32.
        out = jax.nn.dot_product_attention(q, k if key_factor is None else k * key_factor, v, **others, **options)
    return (out.swapaxes(1, 2),)


def _gpu_kernel(arrays: Arrays, *, lse: bool, scale: float, causal: bool, interpret: bool) -> tuple[Any, ...]:
    from jax.experimental.pallas.ops.gpu.attention import mha

    q, k, v = (arrays[name].swapaxes(1, 2) for name in "qkv")
    found = mha(q, k, v, None, scale, causal, interpret=interpret, return_residuals=lse)
    # The kernel's residual is the log-sum-exp in base 2.
    return (found[0].swapaxes(1, 2), found[1] * math.log(2)) if lse else (found.swapaxes(1, 2),)


def _tpu_kernel(arrays: Arrays, *, lse: bool, scale: float, causal: bool) -> tuple[Any, ...]:
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    return (flash_attention(*(arrays[name] for name in "qkv"), causal=causal, sm_scale=scale),)


def _splash_kernel(
    arrays: Arrays, *, lse: bool, scale: float, masks: tuple[Any, ...], softcap: float
) -> tuple[Any, ...]:
    """Splash attention has no batch dim, and compiles its mask in. `masks` has one per batch item, or one for all."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    def attend(mask: Any, item: list[Any]) -> tuple[Any, ...]:
        kernel = splash_attention.make_splash_mha_single_device(
            mask, save_residuals=lse, attn_logits_soft_cap=softcap or None, interpret=True
        )
        q, k, v = item
        q = (q.astype("float32") * scale).astype(q.dtype)  # The kernel leaves scaling to its caller.
        found = kernel(q, k, v, sinks=arrays.get("sinks"))
        return (found[0], found[1][0]) if lse else (found,)

    if len(masks) == 1:
        return tuple(jax.lax.map(functools.partial(attend, masks[0]), [arrays[name] for name in "qkv"]))
    items = (attend(mask, [arrays[name][at] for name in "qkv"]) for at, mask in enumerate(masks))
    return tuple(map(jax.numpy.stack, zip(*items, strict=True)))


def _splash_masks(
    heads: int, shape: tuple[int, int], mask: Tensor | None, causal: bool, window: tuple[int, int]
) -> tuple[Any, ...]:
    from jax.experimental.pallas.ops.tpu import splash_attention

    if max(window) >= 0:
        left, right = (None if size < 0 else size for size in window)
        pattern = splash_attention.LocalMask(shape, (left, 0 if causal else right), 0)
    else:
        pattern = (splash_attention.CausalMask if causal else splash_attention.FullMask)(shape)
    if mask is None:
        return (splash_attention.MultiHeadMask((pattern,) * heads),)
    items = torch.broadcast_tensors(mask, mask.new_empty(1, heads, *shape))[0].numpy() & pattern[:, :]
    return tuple(splash_attention.MultiHeadMask(tuple(map(splash_attention.NumpyMask, item))) for item in items)


@functools.lru_cache(maxsize=256)
def _jitted(kernel: Kernel, settings: Settings) -> tuple[Any, Any]:
    """Returns the forward and the backward. No kernel can be differentiated while it returns its log-sum-exp."""
    forward = functools.partial(kernel, **dict(settings))

    def backward(trainable: Arrays, fixed: Arrays, grad_out: Any) -> Any:
        return jax.vjp(lambda each: forward(each | fixed, lse=False)[0], trainable)[1](grad_out)[0]

    return jax.jit(forward), jax.jit(backward)


@contextlib.contextmanager
def _calling(kernel: Kernel) -> Iterator[None]:
    if kernel is _xla_kernel:
        yield
        return
    from jax.experimental.pallas import tpu

    # Only the TPU flash kernel has no argument that asks for the interpreter.
    interpreted = tpu.force_tpu_interpret_mode(True) if kernel is _tpu_kernel else contextlib.nullcontext()
    # Pallas kernels index with 32 bits, whatever the process has set. On a GPU, float32 would be multiplied in TF32.
    with refusals.declining("jax"), interpreted, jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def _array(tensor: Tensor) -> Any:
    return jax.dlpack.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))


def _tensor(array: Any) -> Tensor:
    return from_dlpack(array.block_until_ready()).clone()


class _JaxCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, settings: Settings, names: list[str], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel, ctx.settings, ctx.arrays = kernel, settings, dict(zip(names, map(_array, tensors), strict=True))
        with _calling(kernel):
            outputs = tuple(map(_tensor, _jitted(kernel, settings)[0](ctx.arrays)))
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        needed = dict(zip(ctx.arrays, ctx.needs_input_grad[3:], strict=True))
        trainable = {name: each for name, each in ctx.arrays.items() if needed[name]}
        fixed = {name: each for name, each in ctx.arrays.items() if not needed[name]}
        with _calling(ctx.kernel):
            gradients = _jitted(ctx.kernel, ctx.settings)[1](trainable, fixed, _array(grad_out))
        return None, None, None, *(_tensor(gradients[name]) if needed[name] else None for name in ctx.arrays)


def _apply(kernel: Kernel, settings: Settings, tensors: dict[str, Tensor]) -> Any:
    outputs = _JaxCall.apply(kernel, settings, list(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return outputs if len(outputs) > 1 else outputs[0]


def _pallas(kernel: Kernel, tensors: dict[str, Tensor], options: dict[str, Any], **settings: Any) -> Any:
    settings["scale"] = tensors["q"].shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    settings["lse"] = options.get("return_lse", False)
    return _apply(kernel, tuple(settings.items()), tensors)


def pallas_gpu(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **options: Any) -> Any:
    return _pallas(_gpu_kernel, {"q": q, "k": k, "v": v}, options, causal=is_causal, interpret=q.is_cpu)


def pallas_tpu(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **options: Any) -> Any:
    return _pallas(_tpu_kernel, {"q": q, "k": k, "v": v}, options, causal=is_causal)


def pallas_splash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **options: Any) -> Any:
    tensors = {"q": q, "k": k, "v": v}
    if "sinks" in options:
        tensors["sinks"] = options["sinks"]
    mask, window = options.get("attn_mask"), options.get("window_size", (-1, -1))
    masks = _splash_masks(q.shape[1], (q.shape[2], k.shape[2]), mask, is_causal, window)
    return _pallas(_splash_kernel, tensors, options, masks=masks, softcap=options.get("softcap", 0.0))


def _xla_arguments(implementation: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Settings, Any]:
    if v.shape != k.shape:
        raise NotImplementedError("V must have K's shape")
    scale, mask, window = options.get("scale"), options.get("attn_mask"), options.get("window_size", (-1, -1))
    settings = {"implementation": implementation, "is_causal": options.get("is_causal", False), "scale": scale}
    if max(window) >= 0:
        unlimited = q.shape[2] + k.shape[2]
        settings["local_window_size"] = tuple(unlimited if size < 0 else size for size in window)
    if options.get("prescaled"):
        settings |= {"key_factor": q.shape[3] ** -0.5 if scale is None else scale, "scale": 1.0}
    tensors = {"q": q, "k": k, "v": v}
    if mask is not None:
        tensors["mask" if mask.dtype == torch.bool else "bias"] = mask
    if options.get("lengths"):
        tensors["key_value_seq_lengths"] = torch.tensor(options["lengths"], dtype=torch.int32, device=q.device)
    return tuple(settings.items()), tensors


@functools.lru_cache(maxsize=256)
def _cudnn_kernel_name(settings: Settings, types: tuple[tuple[str, Any], ...]) -> str | None:
    with refusals.declining("jax"):
        lowered = _jitted(_xla_kernel, settings)[0].trace(dict(types)).lower(lowering_platforms=("cuda",))
    found = re.search(r"__cudnn\$\w+", lowered.as_text())
    return found[0] if found else None


def _xla(implementation: str, *args: Any, report: dict[str, Any] | None = None, **options: Any) -> Any:
    jax.config.update("jax_enable_x64", True)
    settings, tensors = _xla_arguments(implementation, *args, **options)
    kernel: str | None = "xla"
    if implementation == "cudnn":
        kernel = _cudnn_kernel_name(settings, tuple((name, jax.typeof(_array(each))) for name, each in tensors.items()))
    if report is not None:
        report["kernel"] = kernel
    return _apply(_xla_kernel, settings, tensors)


def has_gpu() -> bool:
    return any(device.platform == "gpu" for device in jax.devices())


xla = functools.partial(_xla, "xla")
xla_cudnn = functools.partial(_xla, "cudnn")
