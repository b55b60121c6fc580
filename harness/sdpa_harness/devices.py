"""Chooses the device under test, and tells which dtypes it supports and whether it still works."""

import re
from typing import Any

import torch

from sdpa_cases.errors import suggestion
from sdpa_harness.errors import DeviceBusy, UsageError, message_of, one_line, short_line

HOST = torch.device("cpu")
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

# Outside torch's CUDA allocator, each library has its own message and exception type for a failed allocation.
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "backend out of memory",  # MPS
    "NPU out of memory",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",  # XPU
    "error: out of memory",  # The runtimes of CUDA and HIP
    "CUDA_ERROR_OUT_OF_MEMORY",
    "hipErrorOutOfMemory",
    "CUDA out of memory",  # torch's own, wrapped by a compiler
    "HIP out of memory",
    "STATUS_ALLOC_FAILED",  # cuBLAS, and cuDNN 8
    "_ALLOCATION_FAILED",  # cuDNN 9
    "Triton Error [CUDA]: out of memory",
    "Triton Error [HIP]:  Code: 2,",
    "Failed to allocate memory for requested buffer",  # onnxruntime's arena
    "CUDA failure 2: out of memory",  # onnxruntime's CUDA provider
    "RESOURCE_EXHAUSTED: Out of memory",  # XLA
    "RESOURCE_EXHAUSTED: Failed to allocate",
)
_DEVICE_BUSY = "busy or unavailable"  # CUDA and HIP say this in exclusive-process mode.
_LACKS_DTYPE = re.compile("support|implemented", re.IGNORECASE)


def device_module(device_type: str) -> Any:
    """Returns a module such as torch.cuda, or None for a device type that no installed extension provides."""
    return getattr(torch, device_type, None)


def accelerator() -> str | None:
    """Returns the type of the accelerator that torch can use here, or None."""
    if hasattr(torch, "accelerator"):
        return str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else None
    types = (torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mps")  # torch.accelerator came with 2.6.
    modules = {name: torch.backends.mps if name == "mps" else device_module(name) for name in types}
    return next((name for name, module in modules.items() if module and module.is_available()), None)


def device_indices(device: torch.device) -> list[int]:
    """Returns the indices that a device stands for. With no index, these are all devices of device 0's model."""
    module = device_module(device.type)
    if device.index is not None or not hasattr(module, "get_device_name"):  # The CPU and MPS lack it.
        return [device.index or 0]
    models = [module.get_device_name(index) for index in range(module.device_count())]
    return [index for index, model in enumerate(models) if model == models[0]] or [0]


def open_device(name: str | None, slot: int = 0) -> torch.device:
    """Returns the named device, or else the accelerator, and makes it current. `slot` picks one of several GPUs."""
    name = name or accelerator() or "cpu"
    try:
        device = torch.device(name)
        if hasattr(device_module(device.type), "get_device_name"):  # This type can have several devices.
            indices = device_indices(device)
            device_module(device.type).set_device(indices[slot % len(indices)])
        torch.ones(1, device=device).item()
    except Exception as error:  # torch raises a different type for each kind of missing device.
        if _DEVICE_BUSY in message_of(error) or is_out_of_memory(error):
            raise DeviceBusy(
                f"another process holds the device {name!r}, or has filled it ({one_line(error)[:120]});"
                " if that is a worker of this run, use --jobs 1, or pytest without -n"
            ) from None
        found = accelerator()
        chips = [f"{found}:{index}" for index in range(device_module(found).device_count())] if found else []
        why, choices = _why_unusable(name, error), ", ".join(["cpu", *chips])
        if not device_module(kind := name.partition(":")[0]):
            choices += suggestion(kind, _DEVICE_TYPES)
        raise UsageError(f"cannot use the device {name!r}: {why}; choose from {choices}") from None
    return device


def _why_unusable(name: str, error: Exception) -> str:
    kind, _, index = name.partition(":")
    if kind == "cuda" and not torch.backends.cuda.is_built():
        return f"there is no GPU for torch {torch.__version__}, which is built without CUDA"
    if kind in ("gpu", "rocm", "hip"):
        return "torch calls a GPU cuda, on ROCm too"
    if not hasattr(module := device_module(kind), "is_available"):
        return "torch knows no such device"
    if not module.is_available():
        return f"there is no GPU for torch {torch.__version__} of this kind on this machine"
    if index.isdecimal() and hasattr(module, "device_count") and int(index) >= module.device_count():
        return f"this machine has {module.device_count()}, counted from 0"
    return one_line(error)[:120]


def why_dtype_unsupported(dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns why the device does not support this dtype, or None. MPS refuses float64, and Ascend makes it float32."""
    try:
        actual = torch.empty(1, dtype=dtype, device=device).fill_(1).dtype
    except (TypeError, RuntimeError) as error:
        if not _LACKS_DTYPE.search(str(error)):
            raise
        return one_line(error)
    return None if actual == dtype else f"{device} turns {dtype} into {actual}"


def reference_device(device: torch.device) -> torch.device:
    """Returns the device for the float64 reference. On accelerators other than CUDA and ROCm, that is the CPU.

    Their float64 support is missing, emulated or partial.
    """
    return device if device.type == "cuda" and not why_dtype_unsupported(torch.float64, device) else HOST


def synchronize(device: torch.device) -> None:
    module = device_module(device.type)
    if device.index is None or device.type == "mps":
        module.synchronize()
    else:
        module.synchronize(device)


def read_scalars(*numbers: torch.Tensor) -> list[float]:
    """Returns the values of scalar tensors. Read one by one, each would make the host wait for a GPU."""
    return torch.stack(numbers).tolist() if numbers[0].is_cuda else [number.item() for number in numbers]


def raise_pending_errors(device: torch.device) -> None:
    """Raises any asynchronous error of the last kernel, so that it is attributed to the right call."""
    if device.type != "cpu":
        torch.ones(1, device=device)  # A failed launch is reported by the next launch, and not by synchronize().
    synchronize(device)


def device_fault(device: torch.device) -> str | None:
    """Returns the error that has destroyed the device's context, or None. Every later call would raise it again."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return short_line(f"{type(error).__name__}: {error}".partition("\n")[0])  # General advice follows that line.
    return None


def is_out_of_memory(error: BaseException) -> bool:
    has_message = any(text in message_of(error) for text in _OUT_OF_MEMORY)
    return has_message or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
