# STUB
from sdpa_cases.generate import random_case as wild_case

__all__ = ["wild_case"]
