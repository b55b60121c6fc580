# STUB
from sdpa_harness.runner.handler import _facts, _refuse_interpreter_beside_gpu_kernels, _versions, survey

__all__ = ["_facts", "_refuse_interpreter_beside_gpu_kernels", "_versions", "survey"]
