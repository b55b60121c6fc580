# STUB
from sdpa_harness.backends.environment import _DOCUMENTED, Arithmetic, arithmetic_of, on_platform

__all__ = ["_DOCUMENTED", "Arithmetic", "arithmetic_of", "on_platform"]
