# STUB
from sdpa_cases.tensors import (
    CUTS,
    Inputs,
    call_options,
    copy_of,
    filled_buffers,
    inputs_in,
    new_buffer,
    stored_once,
    write,
)

__all__ = [
    "CUTS",
    "Inputs",
    "call_options",
    "copy_of",
    "filled_buffers",
    "inputs_in",
    "new_buffer",
    "stored_once",
    "write",
]
