# STUB
from sdpa_harness.backends import Answer, Backend, Declined, SdpaBackend, Stage

__all__ = ["Answer", "Backend", "Declined", "SdpaBackend", "Stage"]
