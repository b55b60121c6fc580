# STUB
from sdpa_harness.report.formats import _CUT, _FORMS, FILTERS, MAX_BYTES, MAX_LINE, _cell, _code, _line, markdown

__all__ = ["FILTERS", "MAX_BYTES", "MAX_LINE", "_CUT", "_FORMS", "_cell", "_code", "_line", "markdown"]
