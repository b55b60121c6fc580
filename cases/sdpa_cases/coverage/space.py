# STUB
from sdpa_cases.generate.covering import ABSENT

__all__ = ["ABSENT"]
