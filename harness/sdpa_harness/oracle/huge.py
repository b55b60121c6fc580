# STUB
from sdpa_harness.checks.huge import (
    _ALL_ROWS_UP_TO,
    _GRID_EDGES,
    _INDEX_EDGES,
    _SPREAD,
    Examiner,
    _from_corner,
    _in_piece,
    _moved,
    _nonfinite,
    samples,
)

__all__ = [
    "_ALL_ROWS_UP_TO",
    "_GRID_EDGES",
    "_INDEX_EDGES",
    "_SPREAD",
    "Examiner",
    "_from_corner",
    "_in_piece",
    "_moved",
    "_nonfinite",
    "samples",
]
