# STUB
from sdpa_harness.capturing.live_check import (
    GradientListener,
    Judge,
    OnVerdict,
    _may_have_overflowed,
    follow_gradients,
    nonfinite_input,
    with_own_gradients,
)

__all__ = [
    "GradientListener",
    "Judge",
    "OnVerdict",
    "_may_have_overflowed",
    "follow_gradients",
    "nonfinite_input",
    "with_own_gradients",
]
