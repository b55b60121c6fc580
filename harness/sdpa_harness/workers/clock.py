# STUB
from sdpa_harness.runner.channel import _STATE, BYTES, Clock

__all__ = ["BYTES", "_STATE", "Clock"]
