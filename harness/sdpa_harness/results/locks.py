# STUB
from sdpa_harness.results.files import _remove_if_empty, _takes, locked

__all__ = ["_remove_if_empty", "_takes", "locked"]
