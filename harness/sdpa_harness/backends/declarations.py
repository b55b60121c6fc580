# STUB
from sdpa_harness.backends.user import (
    _ATTRIBUTE,
    _MASK_KINDS,
    Kernel,
    _dtype_name,
    declaration,
    declared_support,
    named_features,
    named_parameters,
    supports,
)

__all__ = [
    "_ATTRIBUTE",
    "_MASK_KINDS",
    "Kernel",
    "_dtype_name",
    "declaration",
    "declared_support",
    "named_features",
    "named_parameters",
    "supports",
]
