# STUB
from sdpa_cases.generate.factors import MISALIGNED_PAIRS, PAIRS, TRIPLES, Array, rows_of

__all__ = ["MISALIGNED_PAIRS", "PAIRS", "TRIPLES", "Array", "rows_of"]
