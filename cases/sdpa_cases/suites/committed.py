# STUB
from sdpa_cases.suites import _listed, features, fenced, id_file, nightly, pr

__all__ = ["_listed", "features", "fenced", "id_file", "nightly", "pr"]
