# STUB
from sdpa_harness.runner.channel import append_only_file as new_file
from sdpa_harness.runner.channel import log_tail, trim_log, whole_lines

__all__ = ["log_tail", "new_file", "trim_log", "whole_lines"]
