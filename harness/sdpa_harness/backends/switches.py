# STUB
from sdpa_harness.backends.process_state import (
    _CALLS,
    _CUDA,
    _FUNCTIONS,
    _RECOMPILES,
    MATMUL_SWITCHES,
    _ask_for_precision,
    restore_switches,
)

__all__ = ["MATMUL_SWITCHES", "_CALLS", "_CUDA", "_FUNCTIONS", "_RECOMPILES", "_ask_for_precision", "restore_switches"]
