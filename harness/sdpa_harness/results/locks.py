# STUB
from sdpa_harness.results.files import locked

__all__ = ["locked"]
