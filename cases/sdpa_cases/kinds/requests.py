# STUB
from sdpa_cases.packed import (
    _REQUEST,
    MAX_REQUESTS,
    MAX_STEPS,
    Request,
    Steps,
    is_uniform,
    parse,
    require_sizes,
    resized,
    sizes,
    written,
)

__all__ = [
    "MAX_REQUESTS",
    "MAX_STEPS",
    "_REQUEST",
    "Request",
    "Steps",
    "is_uniform",
    "parse",
    "require_sizes",
    "resized",
    "sizes",
    "written",
]
