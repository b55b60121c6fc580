# STUB
from sdpa_harness.backends.user import named_features, supports

__all__ = ["named_features", "supports"]
