# STUB
from sdpa_harness.guards.built_in import (
    _LOAD_BYTES,
    _ROW_ALIGNMENT,
    _expanded,
    _is_misaligned,
    align_mask,
    align_qkv,
    contiguous_qkv,
    expand_mask,
    repeat_kv,
)

__all__ = [
    "_LOAD_BYTES",
    "_ROW_ALIGNMENT",
    "_expanded",
    "_is_misaligned",
    "align_mask",
    "align_qkv",
    "contiguous_qkv",
    "expand_mask",
    "repeat_kv",
]
