# STUB
from sdpa_cases.values import (
    _mask,
    _rounded,
    _sent,
    _tied,
    drawn,
    feature_keywords,
    quantized,
    rotation_tensors,
    torch_dtype,
    values,
    values_on,
)

__all__ = [
    "_mask",
    "_rounded",
    "_sent",
    "_tied",
    "drawn",
    "feature_keywords",
    "quantized",
    "rotation_tensors",
    "torch_dtype",
    "values",
    "values_on",
]
