# STUB
from sdpa_harness.guard_specs import case_after_guard as as_passed_on

__all__ = ["as_passed_on"]
