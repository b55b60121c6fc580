# STUB
from sdpa_harness.oracle.budget import (
    _LEAST_FILL,
    _expected,
    lse,
    operands_returned,
    scores,
    with_one_spelling_of_nothing,
)

__all__ = ["_LEAST_FILL", "_expected", "lse", "operands_returned", "scores", "with_one_spelling_of_nothing"]
