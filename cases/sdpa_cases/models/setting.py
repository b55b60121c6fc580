# STUB
from sdpa_cases.models import Runnable

__all__ = ["Runnable"]
