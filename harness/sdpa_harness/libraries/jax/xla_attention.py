"""Runs jax.nn.dot_product_attention under jit on torch tensors, forward and backward."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU's memory from torch.

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sdpa_harness.libraries import refusals

jax.config.update("jax_enable_x64", True)

Settings = tuple[tuple[str, Any], ...]


@functools.lru_cache(maxsize=256)
def functions(settings: Settings) -> tuple[Any, Any]:
    """Returns the jitted forward and backward, which take dicts of arrays with torch's order of dims."""
    options = dict(settings)
    factor = options.pop("key_factor", None)

    def forward(learned: dict[str, Any], fixed: dict[str, Any]) -> Any:
        arrays = learned | fixed
        q, k, v = (arrays.pop(name).swapaxes(1, 2) for name in "qkv")
        with jax.default_matmul_precision("highest"):  # On a GPU, XLA would multiply float32 in TF32.
            out = jax.nn.dot_product_attention(q, k if factor is None else k * factor, v, **arrays, **options)
        return out.swapaxes(1, 2)

    def backward(learned: dict[str, Any], fixed: dict[str, Any], grad_out: Any) -> Any:
        return jax.vjp(lambda each: forward(each, fixed), learned)[1](grad_out)[0]

    return jax.jit(forward), jax.jit(backward)


def custom_call(lowered: Any) -> str | None:
    found = re.search(r"__cudnn\$\w+", lowered.as_text())
    return found[0] if found else None


@functools.lru_cache(maxsize=256)
def _kernel(settings: Settings, forms: tuple[tuple[str, Any], ...]) -> str | None:
    with refusals.declining("jax"):
        return custom_call(functions(settings)[0].lower({}, dict(forms)))


def _array(tensor: Tensor) -> Any:
    return jax.dlpack.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))


def _tensor(array: Any) -> Tensor:
    return from_dlpack(array.block_until_ready()).clone()


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, names: Sequence[str], *tensors: Tensor) -> Tensor:
        ctx.settings, ctx.arrays = settings, dict(zip(names, map(_array, tensors), strict=True))
        return _tensor(functions(settings)[0]({}, ctx.arrays))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [name for name, needed in zip(ctx.arrays, ctx.needs_input_grad[2:], strict=True) if needed]
        learned, fixed = (
            {name: each for name, each in ctx.arrays.items() if (name in wanted) == side} for side in (True, False)
        )
        gradients = functions(ctx.settings)[1](learned, fixed, _array(grad_out))
        return None, None, *(_tensor(gradients[name]) if name in wanted else None for name in ctx.arrays)


def prepared(
    implementation: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    lengths: Sequence[int] | None = None,
    prescaled: bool = False,
) -> tuple[Settings, dict[str, Tensor]]:
    if value.shape != key.shape:
        raise NotImplementedError("V must have K's shape")
    settings = {"implementation": implementation, "is_causal": is_causal, "scale": scale}
    if max(window_size) >= 0:
        far = query.shape[2] + key.shape[2]
        settings["local_window_size"] = tuple(far if size < 0 else size for size in window_size)
    if prescaled:
        settings |= {"key_factor": query.shape[3] ** -0.5 if scale is None else scale, "scale": 1.0}
    tensors = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        tensors["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    if lengths:
        tensors["key_value_seq_lengths"] = torch.tensor(lengths, dtype=torch.int32, device=query.device)
    return tuple(settings.items()), tensors


def _attention(implementation: str, *args: Any, report: dict[str, Any] | None = None, **kwargs: Any) -> Tensor:
    settings, tensors = prepared(implementation, *args, **kwargs)
    kernel: str | None = "xla"
    if implementation == "cudnn":
        kernel = _kernel(settings, tuple((name, jax.typeof(_array(each))) for name, each in tensors.items()))
    ({} if report is None else report)["kernel"] = kernel
    out: Tensor = _Bridge.apply(settings, list(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return out


def has_gpu() -> bool:
    return any(device.platform == "gpu" for device in jax.devices())


xla = functools.partial(_attention, "xla")
xla_cudnn = functools.partial(_attention, "cudnn")
