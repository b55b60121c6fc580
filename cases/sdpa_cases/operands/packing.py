# STUB
from sdpa_cases.packed import _SPARE_KEYS, JUNK, Packing, Row, Step, _starts, rows_of

__all__ = ["JUNK", "_SPARE_KEYS", "Packing", "Row", "Step", "_starts", "rows_of"]
