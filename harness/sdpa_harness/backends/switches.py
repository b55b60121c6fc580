"""Resets torch's process-wide switches, which a user's kernel shares with every other backend in its worker."""

import os
import sys

import torch

_RECOMPILES = 2**16
_KERNELS = ("math", "flash", "mem_efficient", "cudnn")
_AT_START = {kernel: getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _KERNELS}


def restore_switches(declared_precision: str | None) -> None:
    _ask_for_precision(declared_precision)
    torch.set_grad_enabled(True)
    for kernel, enabled in _AT_START.items():
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(enabled)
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
