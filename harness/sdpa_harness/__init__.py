"""Tests attention kernels against a float64 reference.

pytest imports this package in every run on the machine, so its names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdpa_harness.backends.declarations import packed, supports
    from sdpa_harness.capturing.recording import capture
    from sdpa_harness.errors import WrongCall
    from sdpa_harness.report.stored_runs import load
    from sdpa_harness.testing import assert_conforms, assert_model_conforms

__version__ = "0.2.0"
__all__ = ["WrongCall", "assert_conforms", "assert_model_conforms", "capture", "load", "packed", "supports"]

_HOMES = {
    "WrongCall": "sdpa_harness.errors",
    "assert_conforms": "sdpa_harness.testing",
    "assert_model_conforms": "sdpa_harness.testing",
    "capture": "sdpa_harness.capturing.recording",
    "load": "sdpa_harness.report.stored_runs",
    "packed": "sdpa_harness.backends.declarations",
    "supports": "sdpa_harness.backends.declarations",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
