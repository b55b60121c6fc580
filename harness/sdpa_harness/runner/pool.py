# STUB
from sdpa_harness.runner.session import by_problem, run_checks

__all__ = ["by_problem", "run_checks"]
