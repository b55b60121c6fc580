# STUB
from sdpa_cases.generate.factors import MISALIGNED_PAIRS, PAIRS, TRIPLES, rows_of
from sdpa_cases.generate.factors import CoveringArray as Array

__all__ = ["MISALIGNED_PAIRS", "PAIRS", "TRIPLES", "Array", "rows_of"]
