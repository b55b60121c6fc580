# STUB
from sdpa_cases.tensors import (
    CUTS,
    Inputs,
    _by_head,
    _causal_bias,
    _first_of_repeats,
    _view,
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
    "_by_head",
    "_causal_bias",
    "_first_of_repeats",
    "_view",
    "call_options",
    "copy_of",
    "filled_buffers",
    "inputs_in",
    "new_buffer",
    "stored_once",
    "write",
]
