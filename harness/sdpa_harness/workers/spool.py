# STUB
from sdpa_harness.runner.channel import (
    _DUMP_NOISE,
    _MAX_LOG_BYTES,
    _READ_BYTES,
    LOG_BYTES,
    log_tail,
    new_file,
    trim_log,
    whole_lines,
)

__all__ = [
    "LOG_BYTES",
    "_DUMP_NOISE",
    "_MAX_LOG_BYTES",
    "_READ_BYTES",
    "log_tail",
    "new_file",
    "trim_log",
    "whole_lines",
]
