# STUB
from sdpa_harness.backends.environment import activate_chosen_flash, require_chosen_kernels

__all__ = ["activate_chosen_flash", "require_chosen_kernels"]
