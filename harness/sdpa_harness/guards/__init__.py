"""Provides workarounds for faulty kernels, as decorators of an SDPA-shaped callable. They need only torch."""

from sdpa_harness.guards.calls import GuardError, compose
from sdpa_harness.guards.catalog import BUILT_IN
from sdpa_harness.guards.dispatch import avoid_cpu, avoid_cudnn, avoid_efficient, avoid_flash, reject_invalid
from sdpa_harness.guards.installation import Handle, install, uninstall
from sdpa_harness.guards.layout import align_mask, align_qkv, contiguous_qkv, expand_mask, repeat_kv
from sdpa_harness.guards.numerics import cast_mask, fold_scale, rescue_rows
from sdpa_harness.guards.saved_tensors import keep_saved_strides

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
