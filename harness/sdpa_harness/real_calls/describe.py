# STUB
from sdpa_harness.capturing.describe import Described, describe, mask_axes

__all__ = ["Described", "describe", "mask_axes"]
