# STUB
from sdpa_harness.runner.channel import ParentState as Surroundings
from sdpa_harness.runner.channel import Reply, Request

__all__ = ["Reply", "Request", "Surroundings"]
