"""Provides workarounds for faulty kernels, as decorators of an SDPA-shaped callable. They need only torch."""

from sdpa_harness.guards.built_in import (
    GuardError,
    align_mask,
    align_qkv,
    avoid_cpu,
    avoid_cudnn,
    avoid_efficient,
    avoid_flash,
    cast_mask,
    compose,
    contiguous_qkv,
    expand_mask,
    fold_scale,
    keep_saved_strides,
    reject_invalid,
    repeat_kv,
    rescue_rows,
)
from sdpa_harness.guards.catalog import BUILT_IN
from sdpa_harness.guards.scope import Handle, install, uninstall

__all__ = [
    "BUILT_IN",
    "GuardError",
    "Handle",
    "align_mask",
    "align_qkv",
    "avoid_cpu",
    "avoid_cudnn",
    "avoid_efficient",
    "avoid_flash",
    "cast_mask",
    "compose",
    "contiguous_qkv",
    "expand_mask",
    "fold_scale",
    "install",
    "keep_saved_strides",
    "reject_invalid",
    "repeat_kv",
    "rescue_rows",
    "uninstall",
]
