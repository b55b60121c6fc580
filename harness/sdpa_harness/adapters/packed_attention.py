# STUB
from sdpa_harness.libraries.pytorch.packed_attention import gather, gather_each

__all__ = ["gather", "gather_each"]
