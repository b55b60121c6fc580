# STUB
from sdpa_harness.libraries.pytorch import packed_attention

__all__ = ["packed_attention"]
