# STUB
from sdpa_harness.runner.channel import Channel, Handler, serve

__all__ = ["Channel", "Handler", "serve"]
