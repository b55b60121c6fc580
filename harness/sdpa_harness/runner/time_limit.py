# STUB
from sdpa_harness.runner.plan import RunChecks, TimeLimit, _takers

__all__ = ["RunChecks", "TimeLimit", "_takers"]
