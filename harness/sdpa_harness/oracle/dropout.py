# STUB
from sdpa_harness.checks.dropout import wrong_rate

__all__ = ["wrong_rate"]
