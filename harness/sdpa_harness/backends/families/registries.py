# STUB
from sdpa_harness.libraries.registries import documented_kernel, function_of, plugins

__all__ = ["documented_kernel", "function_of", "plugins"]
