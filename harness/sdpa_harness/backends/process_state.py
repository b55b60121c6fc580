"""Keeps one kernel from affecting later calls: resets torch's switches, and detects changes to other global state."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

GARBAGE_BYTE = 0x7B  # It makes a large and finite number in every float dtype.
_M_PERTURB = -6
REPLACED_SDPA = "replaced F.scaled_dot_product_attention"
_DTYPE, _DETERMINISTIC = "changed the default dtype", "changed deterministic mode"
HARMLESS_ON_IMPORT = (REPLACED_SDPA, _DTYPE, _DETERMINISTIC)  # Made on import, these affect all calls equally.
_HAS_MPS_AUTOCAST = torch.amp.autocast_mode.is_autocast_available("mps")  # torch 2.4 has no autocast for MPS.


def _stream_identity(fd: int, name: str) -> object:
    try:
        return os.fstat(fd).st_ino, getattr(getattr(sys, name), "closed", False)
    except OSError:
        return None


# Each function reads a piece of global state. Its key describes what the kernel did if that state has changed.
_READERS: dict[str, Callable[[], object]] = {
    "left inference mode on": torch.is_inference_mode_enabled,
    "left autocast on": lambda: (
        torch._C._is_any_autocast_enabled(),
        _HAS_MPS_AUTOCAST and torch.is_autocast_enabled("mps"),
    ),
    "left a default device or a TorchFunctionMode on": torch._C._len_torch_function_stack,
    "left a TorchDispatchMode on": torch._C._len_torch_dispatch_stack,
    _DTYPE: torch.get_default_dtype,
    _DETERMINISTIC: torch.are_deterministic_algorithms_enabled,
    REPLACED_SDPA: lambda: F.scaled_dot_product_attention,
    "closed or redirected stdout": lambda: _stream_identity(1, "stdout"),
    "closed or redirected stderr": lambda: _stream_identity(2, "stderr"),
}


def read() -> dict[str, object]:
    return {change: reader() for change, reader in _READERS.items()}


def changes_since(before: dict[str, object]) -> list[str]:
    return [change for change, reader in _READERS.items() if reader() != before[change]]


@contextlib.contextmanager
def deterministic_mode(*, strict: bool) -> Iterator[None]:
    """In this mode torch fills uninitialised tensors with NaN. Unless it is strict, torch keeps the same kernels."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=not strict)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


@contextlib.contextmanager
def garbage_in_new_memory() -> Iterator[None]:
    """Makes glibc fill what it allocates. Scratch memory that a kernel keeps would otherwise start as zeros."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
    mallopt(_M_PERTURB, GARBAGE_BYTE ^ 0xFF)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


_CUDA = torch.backends.cuda
# Each switch has a setter and a getter. Older releases of torch lack some.
_SWITCHES = [
    *((_CUDA, f"enable_{name}_sdp", f"{name}_sdp_enabled") for name in ("math", "flash", "mem_efficient", "cudnn")),
    (_CUDA, "allow_fp16_bf16_reduction_math_sdp", "fp16_bf16_reduction_math_sdp_allowed"),
    (torch.backends.mha, "set_fastpath_enabled", "get_fastpath_enabled"),
    (torch._C, "_set_sdp_use_overrideable", "_get_overrideable_sdp_enabled"),
    (torch._C, "_set_mkldnn_enabled", "_get_mkldnn_enabled"),
    (torch._C, "_set_cudnn_enabled", "_get_cudnn_enabled"),
]
_INITIAL = [(getattr(on, setter), getattr(on, getter)()) for on, setter, getter in _SWITCHES if hasattr(on, getter)]
_NAMES = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_fp16_accumulation")
MATMUL_SWITCHES = {name: getattr(_CUDA.matmul, name) for name in _NAMES if hasattr(_CUDA.matmul, name)}


def restore_switches(declared_precision: str | None) -> None:
    # TF32 is off unless the kernel declares it. Triton uses it by default, and many containers enable it in torch.
    torch.set_float32_matmul_precision("high" if declared_precision == "tf32" else "highest")
    if declared_precision:
        os.environ.pop("TRITON_F32_DEFAULT", None)
    else:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
    torch.set_grad_enabled(True)
    torch.set_flush_denormal(False)
    for setter, value in _INITIAL:
        setter(value)
    for name, value in MATMUL_SWITCHES.items():
        setattr(_CUDA.matmul, name, value)
    # After eight recompilations, Dynamo would silently run a compiled kernel eagerly.
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.cache_size_limit = dynamo.config.accumulated_cache_size_limit = 2**16
