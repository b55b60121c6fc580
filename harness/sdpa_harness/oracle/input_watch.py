# STUB
from sdpa_harness.oracle.bits import InputWatch, _geometry, _passed, _words, margins, watch_by_checksum

__all__ = ["InputWatch", "_geometry", "_passed", "_words", "margins", "watch_by_checksum"]
