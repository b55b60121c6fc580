# STUB
from sdpa_harness.backends.torch_kernels import (
    _KERNEL_OF_OP,
    KernelReached,
    KernelWatch,
    QuickMode,
    StopAtKernel,
    _all_warnings,
    _kernel_of,
    declining_with_reason,
    form_of_call,
    reason_under,
    refusal,
)

__all__ = [
    "_KERNEL_OF_OP",
    "KernelReached",
    "KernelWatch",
    "QuickMode",
    "StopAtKernel",
    "_all_warnings",
    "_kernel_of",
    "declining_with_reason",
    "form_of_call",
    "reason_under",
    "refusal",
]
