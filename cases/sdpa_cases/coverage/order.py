# STUB
from sdpa_cases.generate.order import Pairs

__all__ = ["Pairs"]
