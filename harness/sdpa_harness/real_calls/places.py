# STUB
from sdpa_harness.capturing.module_names import ModuleNames as Places

__all__ = ["Places"]
