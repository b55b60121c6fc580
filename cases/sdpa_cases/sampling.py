# STUB
from sdpa_cases.generate import random_cases
from sdpa_cases.generate import with_random_features as with_features

__all__ = ["random_cases", "with_features"]
