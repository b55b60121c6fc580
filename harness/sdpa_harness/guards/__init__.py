"""Workarounds for faulty kernels, as decorators of an SDPA-shaped callable. They need only torch."""

from sdpa_harness.guards.layout import contiguous_qkv, expand_mask

__all__ = ["contiguous_qkv", "expand_mask"]

BUILT_IN = {"contiguous-qkv": contiguous_qkv, "expand-mask": expand_mask}
