# STUB
from sdpa_cases.generate.factors import TAILS, row_of, tail

__all__ = ["TAILS", "row_of", "tail"]
