"""The stand-in's memory, errors and random numbers."""

import contextlib
import ctypes

import torch

CPU = torch.device("cpu")
# CUDA's own numbers for these errors.
INVALID_VALUE, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, LAUNCH_FAILURE = 1, 700, 716, 719

_runtime = ctypes.CDLL(None)
fault, launch_error, capturing = (
    ctypes.c_int.in_dll(_runtime, f"stand_in_{name}") for name in ("fault", "launch_error", "capturing")
)


def check_launch():
    """Raises what a real launch would: a fault that has ended the context, or the error of an earlier launch."""
    if fault.value:
        torch.cuda.synchronize()
    if launch_error.value:
        torch.cuda.check_error(_runtime.cudaGetLastError())


@contextlib.contextmanager
def below_dispatch_modes():
    """A real kernel's work is seen by no dispatch mode, and not by autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def on_host(value):
    """The same memory as a CPU tensor, for each CUDA tensor in `value`. It does not keep that memory alive."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return value
        storage = value.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())
    return type(value)(map(on_host, value)) if isinstance(value, list | tuple) else value


def copied_to(device, value):
    if isinstance(value, torch.Tensor):
        copy = torch.empty_like(value, device=device)
        on_host(copy).copy_(value)
        return copy
    return type(value)(copied_to(device, each) for each in value) if isinstance(value, list | tuple) else value


def next_seed():
    """Follows and advances the device's generator, so that seeding it has the usual effect."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset)) % 2**62
