# STUB
from sdpa_harness.report.stored_runs import (
    _FIELDS,
    _TEXT,
    COPY_SCHEMA,
    StoredRun,
    _files_under,
    _read,
    _rules,
    _texts,
    find_runs,
    load,
    table_of,
)

__all__ = [
    "COPY_SCHEMA",
    "_FIELDS",
    "_TEXT",
    "StoredRun",
    "_files_under",
    "_read",
    "_rules",
    "_texts",
    "find_runs",
    "load",
    "table_of",
]
