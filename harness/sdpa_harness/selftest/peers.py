# STUB
from sdpa_harness.selftest.tolerances import (
    _FLASH_FACTORS,
    _FLOOR,
    _TORCH_FACTORS,
    RULES,
    _attention_in_dtype,
    _largest_error,
    _yardsticks,
    objections,
)

__all__ = [
    "RULES",
    "_FLASH_FACTORS",
    "_FLOOR",
    "_TORCH_FACTORS",
    "_attention_in_dtype",
    "_largest_error",
    "_yardsticks",
    "objections",
]
