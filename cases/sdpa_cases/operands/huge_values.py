# STUB
from sdpa_cases.values import (
    _MASK_TABLE_ITEMS,
    _MASK_TABLE_ROWS,
    _TABLE_ROWS,
    ELEMENTS_PER_PIECE,
    Indices,
    RowTable,
    pieces,
)

__all__ = [
    "ELEMENTS_PER_PIECE",
    "_MASK_TABLE_ITEMS",
    "_MASK_TABLE_ROWS",
    "_TABLE_ROWS",
    "Indices",
    "RowTable",
    "pieces",
]
