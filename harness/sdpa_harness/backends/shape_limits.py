# STUB
from sdpa_harness.backends.spec import Limit, LimitedSupport, one_head_dim

__all__ = ["Limit", "LimitedSupport", "one_head_dim"]
