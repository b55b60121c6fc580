# STUB
from sdpa_harness.results.judge import Change

__all__ = ["Change"]
