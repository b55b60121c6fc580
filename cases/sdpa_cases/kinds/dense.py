# STUB
from sdpa_cases.problem import MAX_TENSOR_ELEMENTS, DenseProblem, require_mask_shape

__all__ = ["MAX_TENSOR_ELEMENTS", "DenseProblem", "require_mask_shape"]
