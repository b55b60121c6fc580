# STUB
from sdpa_harness.backends.user import LibraryBackend

__all__ = ["LibraryBackend"]
