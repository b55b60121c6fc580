# STUB
from sdpa_harness.backends.spec import (
    _LARGEST_VALUE,
    _NEAREST_DTYPES,
    Objection,
    Support,
    _other_dtypes,
    _other_head_dims,
    _other_masks,
)

__all__ = [
    "_LARGEST_VALUE",
    "_NEAREST_DTYPES",
    "Objection",
    "Support",
    "_other_dtypes",
    "_other_head_dims",
    "_other_masks",
]
