# STUB
from sdpa_harness.report.summary import (
    _MAX_REASON,
    _declined,
    _hardware,
    _reasons,
    _unavailable,
    declined_section,
    not_tested,
)

__all__ = ["_MAX_REASON", "_declined", "_hardware", "_reasons", "_unavailable", "declined_section", "not_tested"]
