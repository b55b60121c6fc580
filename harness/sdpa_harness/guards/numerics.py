# STUB
from sdpa_harness.guards.built_in import _FILL, _lifted, cast_mask, fold_scale, rescue_rows

__all__ = ["_FILL", "_lifted", "cast_mask", "fold_scale", "rescue_rows"]
