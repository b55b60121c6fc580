# STUB
from sdpa_harness.diagnose.captured_values import _DIMS, capture_model, cut

__all__ = ["_DIMS", "capture_model", "cut"]
