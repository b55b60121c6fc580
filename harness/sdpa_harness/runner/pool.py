# STUB
from sdpa_harness.runner.session import run_checks

__all__ = ["run_checks"]
