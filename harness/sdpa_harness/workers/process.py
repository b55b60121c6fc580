# STUB
from sdpa_harness.runner.process import (
    _BOOTSTRAP,
    _ENVIRON,
    _TICK,
    IMPORT_SECONDS,
    OWN_WORK_SECONDS,
    Lost,
    WorkerProcess,
    import_seconds,
    too_slow_an_import,
)

__all__ = [
    "IMPORT_SECONDS",
    "OWN_WORK_SECONDS",
    "_BOOTSTRAP",
    "_ENVIRON",
    "_TICK",
    "Lost",
    "WorkerProcess",
    "import_seconds",
    "too_slow_an_import",
]
