"""Lists the backends for the flash-attn package: its dense, variable-length and KV-cache functions."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer
from sdpa_harness.backends.library import COMPILE_FACTOR, LibraryBackend
from sdpa_harness.backends.packed import PackedBackend, PackedSupport
from sdpa_harness.backends.shape_limits import LimitedSupport, one_head_dim
from sdpa_harness.errors import one_line
from sdpa_harness.libraries.flash_attn import flash_attention
from sdpa_harness.oracle.conventions import Conventions

_PACKAGES = ("flash_attn", "triton")
_INSTALL = "pip install --no-build-isolation flash-attn"
_INSTALL_FOR_A_CPU = (
    "pip install triton==3.9.0 einops setuptools && FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE "
    "FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --no-deps --no-build-isolation flash-attn==2.8.3"
)
_IS_COMPILED = find_spec("flash_attn_2_cuda") is not None

_SUPPORT = LimitedSupport(
    dtypes=("fp16", "bf16") if _IS_COMPILED else ("fp16", "bf16", "fp32"),  # Only the Triton kernels take float32.
    head_dims=tuple(range(1, 257)),
    limits=(one_head_dim,),
)


def _why_unavailable(device: torch.device) -> str | None:
    if device.type == "cuda":
        return _why_not_importable() if find_spec("flash_attn") else f"needs flash_attn: {_INSTALL}"
    if device.type != "cpu":
        return f"needs a CPU, CUDA or ROCm device, and the device is {device}"
    if missing := [name for name in (*_PACKAGES, "einops") if not find_spec(name)]:
        return f"needs {missing[0]}: {_INSTALL_FOR_A_CPU}"
    # Later releases of flash-attn take their Triton kernels from aiter.
    for name, release in (("triton", "3.9"), ("flash_attn", "2.8.3")):
        if not f"{(found := _version(name))}.".replace("+", ".").startswith(f"{release}."):
            return f"needs {name} {release} on a CPU, and has {found}: {_INSTALL_FOR_A_CPU}"
    return None


def _why_not_importable() -> str | None:
    """FlashAttention 4, an install that compiled nothing, and a build for another torch all have the folder too."""
    try:
        import_module("flash_attn.flash_attn_interface")
    except Exception as error:
        return f"flash_attn cannot be imported ({one_line(error)}): {_INSTALL}"
    return None


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # Some builds of torch bring Triton under another name.
        return "another build"


class _Dense(LibraryBackend):
    def why_unavailable(self, device: torch.device) -> str | None:
        return _why_unavailable(device)


class _Packed(PackedBackend):
    packages, time_factor = _PACKAGES, COMPILE_FACTOR

    def __init__(self, name: str, description: str, function: Callable[..., Any], *, backward: bool) -> None:
        super().__init__(function, PackedSupport("any", backward=backward))
        self.name, self.description = name, description
        self.function_name = f"{function.__module__}:{function.__name__}"
        self.support = replace(_SUPPORT, features=self.support.features, gradients=backward)

    def why_unavailable(self, device: torch.device) -> str | None:
        return _why_unavailable(device)

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        def named(query: torch.Tensor, *rest: Any, **features: Any) -> Any:
            answer.kernel = flash_attention.kernel_name(query.device)
            return self._function(query, *rest, **features)

        return named


BACKENDS = [
    _Dense(
        "flash-attn",
        "flash_attn_func",
        f"{flash_attention.__name__}:dense",
        replace(
            _SUPPORT,
            masks=("causal",),
            gradients=True,
            unusual_calls=False,
            conventions=Conventions(causal="bottom_right"),
            features=("left", "right", "softcap", "alibi", "lse"),
        ),
        packages=_PACKAGES,
    ),
    _Packed("flash-attn-varlen", "flash_attn_varlen_func", flash_attention.varlen, backward=True),
    _Packed("flash-attn-kvcache", "flash_attn_with_kvcache", flash_attention.kvcache, backward=False),
]
