# STUB
from sdpa_cases.packed import (
    MAX_REQUESTS,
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
    "Request",
    "Steps",
    "is_uniform",
    "parse",
    "require_sizes",
    "resized",
    "sizes",
    "written",
]
