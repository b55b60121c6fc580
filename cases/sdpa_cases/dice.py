# STUB
from sdpa_cases.generate import Choice, Dice

__all__ = ["Choice", "Dice"]
