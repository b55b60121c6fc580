# STUB
from sdpa_harness.backends.process_state import restore_switches

__all__ = ["restore_switches"]
