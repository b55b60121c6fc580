# STUB
from sdpa_harness.oracle.budget import MARGIN, Expected

__all__ = ["MARGIN", "Expected"]
