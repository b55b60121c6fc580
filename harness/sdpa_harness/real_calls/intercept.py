# STUB
from sdpa_harness.capturing.intercept import Call, intercepting

__all__ = ["Call", "intercepting"]
