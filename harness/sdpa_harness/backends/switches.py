"""Resets torch's process-wide switches, which a user's kernel shares with every other backend in its worker."""

import os
import sys

import torch

_RECOMPILES = 2**16
_CUDA = torch.backends.cuda
# Each switch has a setter and a getter. Older releases of torch lack some.
_FUNCTIONS = [
    *(
        (_CUDA, f"enable_{kernel}_sdp", f"{kernel}_sdp_enabled")
        for kernel in ("math", "flash", "mem_efficient", "cudnn")
    ),
    (_CUDA, "allow_fp16_bf16_reduction_math_sdp", "fp16_bf16_reduction_math_sdp_allowed"),
    (torch.backends.mha, "set_fastpath_enabled", "get_fastpath_enabled"),
    (torch._C, "_set_sdp_use_overrideable", "_get_overrideable_sdp_enabled"),
    (torch._C, "_set_mkldnn_enabled", "_get_mkldnn_enabled"),
    (torch._C, "_set_cudnn_enabled", "_get_cudnn_enabled"),
]
_CALLS = [
    (getattr(home, setter), getattr(home, getter)()) for home, setter, getter in _FUNCTIONS if hasattr(home, getter)
]
MATMUL_SWITCHES = {
    name: getattr(_CUDA.matmul, name)
    for name in (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    )
    if hasattr(_CUDA.matmul, name)
}


def restore_switches(declared_precision: str | None) -> None:
    _ask_for_precision(declared_precision)
    torch.set_grad_enabled(True)
    torch.set_flush_denormal(False)
    for setter, value in _CALLS:
        setter(value)
    for name, value in MATMUL_SWITCHES.items():
        setattr(_CUDA.matmul, name, value)
    # Past its limit of eight forms of call, Dynamo runs a compiled kernel eagerly, and says nothing.
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.cache_size_limit = dynamo.config.accumulated_cache_size_limit = _RECOMPILES


def _ask_for_precision(declared: str | None) -> None:
    """Turns TF32 off unless it is declared. Triton uses it by default, and many containers tell torch to."""
    torch.set_float32_matmul_precision("high" if declared == "tf32" else "highest")
    if declared:
        os.environ.pop("TRITON_F32_DEFAULT", None)
    else:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
