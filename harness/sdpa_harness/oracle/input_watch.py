# STUB
from sdpa_harness.oracle.bits import InputWatch, margins

__all__ = ["InputWatch", "margins"]
