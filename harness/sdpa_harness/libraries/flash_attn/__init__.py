"""The backends for the flash-attn package: its dense, variable-length and KV-cache functions."""

from dataclasses import replace
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_harness.backends.packed import BATCH_FEATURES, PackedBackend
from sdpa_harness.backends.spec import COMPILE_FACTOR, Support
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.errors import one_line
from sdpa_harness.libraries.flash_attn import flash_attention
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = flash_attention.__name__
_INSTALL = "pip install --no-build-isolation flash-attn"
_INSTALL_FOR_A_CPU = (
    "pip install triton==3.9.0 einops setuptools && FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE "
    "FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --no-deps --no-build-isolation flash-attn==2.8.3"
)
# Only the Triton kernels support float32.
_DTYPES = ("fp16", "bf16") if find_spec("flash_attn_2_cuda") else ("fp16", "bf16", "fp32")
_CALLS = Support(dtypes=_DTYPES, head_dims=range(1, 257), gradients=True, equal_head_dims=True)
_DENSE = replace(
    _CALLS,
    masks=("causal",),
    unusual_calls=False,
    conventions=Conventions(causal="bottom_right"),
    features=("left", "right", "softcap", "alibi", "lse"),
)
_VARLEN = replace(_CALLS, packed=True, replay="any", features=(*BATCH_FEATURES, "alibi", "lse"))
_KVCACHE = replace(_VARLEN, gradients=False)


def _why_unusable(device: torch.device) -> str | None:
    if device.type == "cuda":
        if not find_spec("flash_attn"):
            return f"needs flash_attn: {_INSTALL}"
        # find_spec also finds FlashAttention 4, an install that compiled nothing, and a build for another torch.
        try:
            import_module("flash_attn.flash_attn_interface")
        except Exception as error:
            return f"flash_attn cannot be imported ({one_line(error)}): {_INSTALL}"
        return None
    if device.type != "cpu":
        return f"needs a CPU, CUDA or ROCm device, and the device is {device}"
    for name in ("flash_attn", "triton", "einops"):
        if not find_spec(name):
            return f"needs {name}: {_INSTALL_FOR_A_CPU}"
    # Later releases of flash-attn get their Triton kernels from aiter.
    for name, release in (("triton", "3.9"), ("flash_attn", "2.8.3")):
        installed = _version(name)
        if not f"{installed}.".replace("+", ".").startswith(f"{release}."):
            return f"needs {name} {release} on a CPU, and has {installed}: {_INSTALL_FOR_A_CPU}"
    return None


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # Some builds of torch bring Triton under another name.
        return "another build"


_SHARED: dict[str, Any] = {
    "packages": ("flash_attn", "triton"),
    "why_unusable": _why_unusable,
    "kernel_name": flash_attention.kernel_name,
    "time_factor": COMPILE_FACTOR,
}
BACKENDS = [
    LibraryBackend("flash-attn", "flash_attn_func", f"{_ADAPTER}:dense", _DENSE, **_SHARED),
    PackedBackend("flash-attn-varlen", "flash_attn_varlen_func", f"{_ADAPTER}:varlen", _VARLEN, **_SHARED),
    PackedBackend("flash-attn-kvcache", "flash_attn_with_kvcache", f"{_ADAPTER}:kvcache", _KVCACHE, **_SHARED),
]
