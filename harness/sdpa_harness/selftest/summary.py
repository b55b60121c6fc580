# STUB
from sdpa_harness.selftest.scoring import MAX_SHARE_OF_ZEROS, _correct_kernels, _faults, _peers, _zeros, summarize_trial

__all__ = ["MAX_SHARE_OF_ZEROS", "_correct_kernels", "_faults", "_peers", "_zeros", "summarize_trial"]
