# STUB
from sdpa_harness.results.runs import (
    JOB_BASELINE,
    REPLACED,
    REPORT_FILES,
    RESULTS_FILE,
    RUN_FILES,
    RUN_LINES,
    RunRecorder,
    _interned_key,
    _joined,
    read_run,
    results_file,
)

__all__ = [
    "JOB_BASELINE",
    "REPLACED",
    "REPORT_FILES",
    "RESULTS_FILE",
    "RUN_FILES",
    "RUN_LINES",
    "RunRecorder",
    "_interned_key",
    "_joined",
    "read_run",
    "results_file",
]
