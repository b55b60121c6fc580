"""Provides workarounds for faulty kernels, as decorators of an SDPA-shaped callable. They need only torch."""

from sdpa_harness.guards.calls import GuardError, compose
from sdpa_harness.guards.catalog import BUILT_IN
from sdpa_harness.guards.dispatch import avoid_cpu, avoid_cudnn, avoid_efficient, avoid_flash, reject_invalid
from sdpa_harness.guards.installation import Handle, install, uninstall
from sdpa_harness.guards.layout import align_mask, contiguous_qkv, expand_mask, repeat_kv
from sdpa_harness.guards.numerics import cast_mask, fold_scale, rescue_rows

__all__ = [
    "BUILT_IN",
    "GuardError",
    "Handle",
    "align_mask",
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
    "reject_invalid",
    "repeat_kv",
    "rescue_rows",
    "uninstall",
]
