# STUB
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.backends.loading import backends_for_suite as for_suite
from sdpa_harness.backends.loading import known_names as names_beside

__all__ = ["BUILT_IN", "for_suite", "names_beside"]
