# STUB
from sdpa_harness.diagnose.describe import describe

__all__ = ["describe"]
