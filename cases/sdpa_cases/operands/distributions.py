# STUB
from sdpa_cases.values import FROM_NOISE, shift

__all__ = ["FROM_NOISE", "shift"]
