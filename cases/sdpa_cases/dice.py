# STUB
from sdpa_cases.generate import Rng as Dice

__all__ = ["Dice"]
