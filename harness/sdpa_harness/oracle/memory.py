# STUB
from sdpa_harness.checks.invariants import (
    _JUNK_BYTE,
    _RETRIES,
    changed_in_another_call,
    dirty_allocator,
    nan_in_new_tensors,
    repeats,
)

__all__ = ["_JUNK_BYTE", "_RETRIES", "changed_in_another_call", "dirty_allocator", "nan_in_new_tensors", "repeats"]
