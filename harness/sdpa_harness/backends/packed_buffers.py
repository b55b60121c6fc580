# STUB
from sdpa_harness.backends.packed import Batch, PackedBuffers, _around

__all__ = ["Batch", "PackedBuffers", "_around"]
