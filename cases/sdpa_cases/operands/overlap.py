# STUB
from sdpa_cases.layouts import first_at_address

__all__ = ["first_at_address"]
