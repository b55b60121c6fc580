# STUB
from sdpa_harness.results.runs import (
    JOB_BASELINE,
    REPLACED,
    REPORT_FILES,
    RESULTS_FILE,
    RUN_FILES,
    RunRecorder,
    read_run,
    results_file,
)

__all__ = [
    "JOB_BASELINE",
    "REPLACED",
    "REPORT_FILES",
    "RESULTS_FILE",
    "RUN_FILES",
    "RunRecorder",
    "read_run",
    "results_file",
]
