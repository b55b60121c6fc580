# STUB
from sdpa_harness.guards.built_in import (
    _SWITCHES,
    _SWITCHING,
    Function,
    _avoiding,
    _constant_when_compiled,
    avoid_cpu,
    avoid_cudnn,
    avoid_efficient,
    avoid_flash,
    is_enabled,
    reject_invalid,
)

__all__ = [
    "_SWITCHES",
    "_SWITCHING",
    "Function",
    "_avoiding",
    "_constant_when_compiled",
    "avoid_cpu",
    "avoid_cudnn",
    "avoid_efficient",
    "avoid_flash",
    "is_enabled",
    "reject_invalid",
]
