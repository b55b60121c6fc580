# STUB
from sdpa_harness.oracle.reference import MAX_SCORES, math_outputs

__all__ = ["MAX_SCORES", "math_outputs"]
