# STUB
from sdpa_cases.layouts import Placement

__all__ = ["Placement"]
