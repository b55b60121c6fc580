# STUB
from sdpa_harness.runner.channel import Reply, Request, Surroundings

__all__ = ["Reply", "Request", "Surroundings"]
