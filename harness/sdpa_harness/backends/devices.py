"""The device under test."""

import torch

from sdpa_harness.errors import UsageError, one_line

# Outside the CUDA allocator, a failed allocation is a plain RuntimeError.
_PLAIN_OUT_OF_MEMORY = ("DefaultCPUAllocator", "backend out of memory", "error: out of memory", "STATUS_ALLOC_FAILED")


def like_devices(device: torch.device) -> list[int]:
    """The GPUs that a plain `cuda` stands for: those of the first one's model, since a run has one platform."""
    if device.type != "cuda" or device.index is not None:
        return [device.index or 0]
    models = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return [index for index, model in enumerate(models) if model == models[0]] or [0]


def open_device(name: str | None, slot: int = 0) -> torch.device:
    """The named device, or a GPU if there is one, made current. Workers take the GPUs in turn, by their `slot`."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda":
            indices = like_devices(device)
            torch.cuda.set_device(indices[slot % len(indices)])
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
