# STUB
from sdpa_harness.guards.built_in import (
    _OPTIONS,
    Attention,
    Guard,
    GuardError,
    by_name,
    compose,
    is_causal_bias,
    mask_with_data,
)

__all__ = ["_OPTIONS", "Attention", "Guard", "GuardError", "by_name", "compose", "is_causal_bias", "mask_with_data"]
