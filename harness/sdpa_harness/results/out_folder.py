# STUB
from sdpa_harness.results.runs import _MARKS, _move, claimed, clear, foreign_file, put_back, require_ours

__all__ = ["_MARKS", "_move", "claimed", "clear", "foreign_file", "put_back", "require_ours"]
