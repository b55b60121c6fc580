# STUB
from sdpa_cases.case import GRADIENT_AXES, MASK_AXES, applicable, changed

__all__ = ["GRADIENT_AXES", "MASK_AXES", "applicable", "changed"]
