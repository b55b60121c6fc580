"""The device under test, and the environment that a run records."""

import platform
from typing import Any

import torch

from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.results.records import Environment

# Outside the CUDA allocator, a failed allocation is a plain RuntimeError.
_PLAIN_OUT_OF_MEMORY = ("DefaultCPUAllocator", "backend out of memory", "error: out of memory", "STATUS_ALLOC_FAILED")


def open_device(name: str | None) -> torch.device:
    """The named device, or the GPU if there is one, made current."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        torch.ones(1, device=device).item()
    except Exception as error:  # torch raises a different type for each kind of missing device
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
        raise UsageError(f"cannot use the device {name!r} ({one_line(error)[:120]}); choose from {choices}") from None
    return device


def why_not_held(dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the device has no tensors of this dtype, as MPS has none of float64."""
    try:
        torch.empty(0, dtype=dtype, device=device)
    except TypeError as error:
        return one_line(error)
    return None


def synchronize(device: torch.device) -> None:
    """Wait for the device, so that a kernel's fault is raised by its own check."""
    module = getattr(torch, device.type)
    if device.index is None or device.type == "mps":
        module.synchronize()
    else:
        module.synchronize(device)


def is_usable(device: torch.device) -> bool:
    """False after a fault that ends a CUDA context, since every later call raises it again."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    plain = isinstance(error, RuntimeError) and any(text in str(error) for text in _PLAIN_OUT_OF_MEMORY)
    return plain or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def describe_environment(device: torch.device) -> Environment:
    details = {"python": platform.python_version(), "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    if device.type == "cpu":
        name = f"cpu-{platform.machine()}-{details['cpu_capability']}"
    elif device.type == "cuda":
        name, gpu_details = _describe_gpu(torch.cuda.get_device_properties(device))
        details |= gpu_details
    else:
        name = device.type
    return Environment(
        platform=name.lower().replace(" ", ""), device=str(device), torch=str(torch.__version__), details=details
    )


def _describe_gpu(gpu: Any) -> tuple[str, dict[str, str]]:
    if torch.version.hip:
        name = f"rocm-{gpu.gcnArchName.split(':')[0]}"
        details = {"gpu": gpu.name, "hip": torch.version.hip}
        library = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)  # absent in older releases
        if library and library().name.lower() == "ck":
            name += "-ck"
    else:
        name = f"cuda-sm{gpu.major}{gpu.minor}"
        details = {"gpu": gpu.name, "cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    implementation = getattr(torch.nn.attention, "current_flash_attention_impl", None)  # likewise
    if implementation and implementation():
        name += f"-{implementation()}"
    return name, details
