# STUB
from sdpa_harness.runner.handler import (
    _ALTERS,
    _built_in_alters,
    _default_kernel,
    _has_mask_tensor,
    _on_meta,
    alters,
    guarded_cases,
)

__all__ = ["_ALTERS", "_built_in_alters", "_default_kernel", "_has_mask_tensor", "_on_meta", "alters", "guarded_cases"]
