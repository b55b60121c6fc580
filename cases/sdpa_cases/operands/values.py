# STUB
from sdpa_cases.values import feature_keywords, quantized, rotation_tensors, torch_dtype, values, values_on

__all__ = ["feature_keywords", "quantized", "rotation_tensors", "torch_dtype", "values", "values_on"]
