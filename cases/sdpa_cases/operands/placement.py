# STUB
from sdpa_cases.layouts import _MAX_WORK, Placement

__all__ = ["_MAX_WORK", "Placement"]
