# STUB
from sdpa_harness.runner.channel import CLOCK_BYTES as BYTES
from sdpa_harness.runner.channel import Clock

__all__ = ["BYTES", "Clock"]
