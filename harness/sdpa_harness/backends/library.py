# STUB
from sdpa_harness.backends.user import COMPILE_FACTOR, PLAIN_CALLS, WINDOWS, LibraryBackend, _same_switches

__all__ = ["COMPILE_FACTOR", "PLAIN_CALLS", "WINDOWS", "LibraryBackend", "_same_switches"]
