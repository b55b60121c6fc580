# STUB
from sdpa_harness.oracle.compare import _MAX_PARTS, _cell_size, _Flags, picture, strip, wrong_indices

__all__ = ["_MAX_PARTS", "_Flags", "_cell_size", "picture", "strip", "wrong_indices"]
