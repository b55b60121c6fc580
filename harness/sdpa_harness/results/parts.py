# STUB
from sdpa_harness.results.partial_runs import header_mismatch as mismatch
from sdpa_harness.results.partial_runs import merge_shards as merged
from sdpa_harness.results.partial_runs import results_to_keep

__all__ = ["merged", "mismatch", "results_to_keep"]
