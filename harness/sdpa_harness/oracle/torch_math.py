# STUB
from sdpa_harness.oracle.reference import math_outputs

__all__ = ["math_outputs"]
