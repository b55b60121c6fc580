# STUB
from sdpa_harness.diagnose.bug_report import _TILES, _last_tile, bug_report, facts, item

__all__ = ["_TILES", "_last_tile", "bug_report", "facts", "item"]
