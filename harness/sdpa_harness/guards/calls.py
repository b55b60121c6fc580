# STUB
from sdpa_harness.guards.built_in import Attention, Guard, is_causal_bias
from sdpa_harness.guards.built_in import options_by_name as by_name

__all__ = ["Attention", "Guard", "by_name", "is_causal_bias"]
