"""Detects changes to process-wide state, which a kernel must leave alone since they would affect later calls.

Resets torch's process-wide switches, which a user's kernel shares with every other backend in its worker.
"""

import os
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F

State = dict[str, object]

REPLACED_SDPA = "replaced F.scaled_dot_product_attention"
_DTYPE, _DETERMINISTIC = "changed the default dtype", "changed deterministic mode"
HARMLESS_ON_IMPORT = (REPLACED_SDPA, _DTYPE, _DETERMINISTIC)  # They are then the same for all checks of a run.
_MPS_AUTOCASTS = torch.amp.autocast_mode.is_autocast_available("mps")  # In torch 2.4 it does not.


def _stream(fd: int, name: str) -> object:
    try:
        return os.fstat(fd).st_ino, getattr(getattr(sys, name), "closed", False)
    except OSError:
        return None


# Each key says what the kernel did if that reader's value changes.
_READERS: dict[str, Callable[[], object]] = {
    "left inference mode on": torch.is_inference_mode_enabled,
    "left autocast on": lambda: (
        torch._C._is_any_autocast_enabled(),
        _MPS_AUTOCASTS and torch.is_autocast_enabled("mps"),
    ),
    "left a default device or a TorchFunctionMode on": torch._C._len_torch_function_stack,
    "left a TorchDispatchMode on": torch._C._len_torch_dispatch_stack,
    _DTYPE: torch.get_default_dtype,
    _DETERMINISTIC: torch.are_deterministic_algorithms_enabled,
    REPLACED_SDPA: lambda: F.scaled_dot_product_attention,
    "closed or redirected stdout": lambda: _stream(1, "stdout"),
    "closed or redirected stderr": lambda: _stream(2, "stderr"),
}


def read() -> State:
    return {change: reader() for change, reader in _READERS.items()}


def changes_since(before: State) -> list[str]:
    return [change for change, reader in _READERS.items() if reader() != before[change]]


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
