# STUB
from sdpa_harness.backends.torch_kernels import TorchBackend, chosen_kernel, default_kernel

__all__ = ["TorchBackend", "chosen_kernel", "default_kernel"]
