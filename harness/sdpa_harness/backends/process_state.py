"""Detects changes to process-wide state, which a kernel must leave alone since they would affect later calls."""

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
