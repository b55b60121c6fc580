# STUB
from sdpa_harness.backends.torch_kernels import ModeWithoutDynamo as QuickMode

__all__ = ["QuickMode"]
