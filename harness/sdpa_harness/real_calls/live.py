# STUB
from sdpa_harness.capturing.live_check import LiveCheck as Judge
from sdpa_harness.capturing.live_check import follow_gradients, nonfinite_input, with_own_gradients

__all__ = ["Judge", "follow_gradients", "nonfinite_input", "with_own_gradients"]
