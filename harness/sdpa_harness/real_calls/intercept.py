# STUB
from sdpa_harness.capturing.intercept import (
    _DEVICE_KEYS,
    _KEYS,
    _OP,
    AUTOGRAD_KEYS,
    Call,
    Handler,
    _Depth,
    _depth,
    _Function,
    _handlers,
    _kernel,
    disable_dynamo,
    intercepting,
)

__all__ = [
    "AUTOGRAD_KEYS",
    "_DEVICE_KEYS",
    "_KEYS",
    "_OP",
    "Call",
    "Handler",
    "_Depth",
    "_Function",
    "_depth",
    "_handlers",
    "_kernel",
    "disable_dynamo",
    "intercepting",
]
