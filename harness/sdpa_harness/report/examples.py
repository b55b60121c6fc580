# STUB
from sdpa_harness.report.causes import (
    _MAX_SPANS,
    LOG_LINES,
    _message,
    _names_of,
    checks,
    dim_names,
    distinct,
    failure_label,
    failure_lines,
    report_lines,
    some_modules,
    where,
)

__all__ = [
    "LOG_LINES",
    "_MAX_SPANS",
    "_message",
    "_names_of",
    "checks",
    "dim_names",
    "distinct",
    "failure_label",
    "failure_lines",
    "report_lines",
    "some_modules",
    "where",
]
