# STUB
from sdpa_harness.oracle.compare import (
    _BIAS_OF_EXP,
    _NOISE_FLOOR,
    _RMS_OF_A_ROUNDING,
    _SIGMAS,
    Aggregates,
    plain_limits,
)

__all__ = ["_BIAS_OF_EXP", "_NOISE_FLOOR", "_RMS_OF_A_ROUNDING", "_SIGMAS", "Aggregates", "plain_limits"]
