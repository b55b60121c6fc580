# STUB
from sdpa_harness.runner.session import spread

__all__ = ["spread"]
