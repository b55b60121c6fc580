# STUB
from sdpa_cases.generate.factors import FACTORS, space_within
from sdpa_cases.generate.factors import SupportedValues as Levels

__all__ = ["FACTORS", "Levels", "space_within"]
