# STUB
from sdpa_harness.diagnose.bug_report import REPORT, clear, diagnose_all, numbered, one_of_each_group

__all__ = ["REPORT", "clear", "diagnose_all", "numbered", "one_of_each_group"]
