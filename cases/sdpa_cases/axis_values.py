# STUB
from sdpa_cases.selection import CASE_AXES, axis_value

__all__ = ["CASE_AXES", "axis_value"]
