# STUB
from sdpa_harness.oracle.compare import plain_limits

__all__ = ["plain_limits"]
