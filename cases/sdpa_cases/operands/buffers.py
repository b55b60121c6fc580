# STUB
from sdpa_cases.tensors import MARGIN, fenced_buffer, poisoned_buffer, untouched_buffer

__all__ = ["MARGIN", "fenced_buffer", "poisoned_buffer", "untouched_buffer"]
