# STUB
from sdpa_harness.backends.packed import Batch, PackedBuffers

__all__ = ["Batch", "PackedBuffers"]
