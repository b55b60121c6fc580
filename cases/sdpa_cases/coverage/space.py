# STUB
from sdpa_cases.generate.covering import _CHANCES, _IMPOSSIBLE, ABSENT, Flags, Level, Row, Space, _ascending, _chance

__all__ = ["ABSENT", "_CHANCES", "_IMPOSSIBLE", "Flags", "Level", "Row", "Space", "_ascending", "_chance"]
