# STUB
from sdpa_harness.results.partial_runs import (
    _MACHINE,
    _difference,
    _libraries,
    _own_code,
    _request,
    _rules,
    merged,
    mismatch,
    results_to_keep,
)

__all__ = [
    "_MACHINE",
    "_difference",
    "_libraries",
    "_own_code",
    "_request",
    "_rules",
    "merged",
    "mismatch",
    "results_to_keep",
]
