# STUB
from sdpa_harness.backends.torch_kernels import (
    _CAN_BE_ASKED,
    BACKENDS,
    FLASH,
    HAS_GQA,
    TorchBackend,
    _needed_device,
    _plainest_call,
    _watched_call,
    chosen_kernel,
    default_kernel,
)

__all__ = [
    "BACKENDS",
    "FLASH",
    "HAS_GQA",
    "_CAN_BE_ASKED",
    "TorchBackend",
    "_needed_device",
    "_plainest_call",
    "_watched_call",
    "chosen_kernel",
    "default_kernel",
]
