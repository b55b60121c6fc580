# STUB
from sdpa_harness.report.causes import bug_report_lines as report_lines
from sdpa_harness.report.causes import describe_location as where
from sdpa_harness.report.causes import dim_names, failure_label, failure_lines
from sdpa_harness.report.causes import format_checks as checks
from sdpa_harness.report.causes import format_modules as some_modules

__all__ = ["checks", "dim_names", "failure_label", "failure_lines", "report_lines", "some_modules", "where"]
