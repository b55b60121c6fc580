# STUB
from sdpa_cases.noise import _GOLDEN, Floats, _bits, _scramble, bits_at, normal, uniform

__all__ = ["_GOLDEN", "Floats", "_bits", "_scramble", "bits_at", "normal", "uniform"]
