# STUB
from sdpa_harness.oracle.conventions import FLUSH, FORMATS, LEAST_NORMAL_FP16, Count, Format, Precision

__all__ = ["FLUSH", "FORMATS", "LEAST_NORMAL_FP16", "Count", "Format", "Precision"]
