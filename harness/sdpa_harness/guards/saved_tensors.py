# STUB
from sdpa_harness.guards.built_in import _SAVED_ROW_ALIGNMENT, _Save, _Saved, _without_gaps, keep_saved_strides

__all__ = ["_SAVED_ROW_ALIGNMENT", "_Save", "_Saved", "_without_gaps", "keep_saved_strides"]
