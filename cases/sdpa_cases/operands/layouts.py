# STUB
from sdpa_cases.layouts import (
    ELEMENT_BYTES,
    LAYOUTS,
    Layouts,
    element_bytes,
    layout_names,
    needed_overlap,
    parse_layout,
    place,
)

__all__ = [
    "ELEMENT_BYTES",
    "LAYOUTS",
    "Layouts",
    "element_bytes",
    "layout_names",
    "needed_overlap",
    "parse_layout",
    "place",
]
