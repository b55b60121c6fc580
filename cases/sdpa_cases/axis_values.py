# STUB
from sdpa_cases.selection import _FILLS, _TYPES, _WORDS, CASE_AXES, axis_value

__all__ = ["CASE_AXES", "_FILLS", "_TYPES", "_WORDS", "axis_value"]
