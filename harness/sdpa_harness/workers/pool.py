# STUB
from sdpa_harness.runner.session import Answer, AnyWorker, Job, _side_by_side, spread

__all__ = ["Answer", "AnyWorker", "Job", "_side_by_side", "spread"]
