# STUB
from sdpa_cases.facts import FACTS as TRAITS
from sdpa_cases.facts import MASKS_WITHOUT_HIDDEN_ROWS, has_hidden_rows, has_independent_errors

__all__ = ["MASKS_WITHOUT_HIDDEN_ROWS", "TRAITS", "has_hidden_rows", "has_independent_errors"]
