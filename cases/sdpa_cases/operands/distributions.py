# STUB
from sdpa_cases.values import shift

__all__ = ["shift"]
