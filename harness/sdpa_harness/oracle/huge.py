# STUB
from sdpa_harness.checks.huge import samples

__all__ = ["samples"]
