# STUB
from sdpa_harness.oracle.conventions import FLUSH, FORMATS, Count, Format, Precision

__all__ = ["FLUSH", "FORMATS", "Count", "Format", "Precision"]
