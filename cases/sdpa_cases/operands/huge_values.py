# STUB
from sdpa_cases.values import RowTable, pieces

__all__ = ["RowTable", "pieces"]
