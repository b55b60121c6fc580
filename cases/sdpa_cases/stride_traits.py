# STUB
from sdpa_cases.facts import (
    _BSHD,
    _differ,
    _given,
    _has_dense_backward,
    _like,
    _read,
    dk_head_stride_differs,
    dv_strides_differ,
    grad_out_strides_differ,
)

__all__ = [
    "_BSHD",
    "_differ",
    "_given",
    "_has_dense_backward",
    "_like",
    "_read",
    "dk_head_stride_differs",
    "dv_strides_differ",
    "grad_out_strides_differ",
]
