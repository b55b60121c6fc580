# STUB
from sdpa_harness.runner.channel import Channel, serve

__all__ = ["Channel", "serve"]
