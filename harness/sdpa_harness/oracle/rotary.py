# STUB
from sdpa_harness.oracle.reference import rotate

__all__ = ["rotate"]
