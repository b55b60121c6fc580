# STUB
from sdpa_harness.backends.spec import Support

__all__ = ["Support"]
