"""The backends for ONNX's Attention operator: in torch, in onnxruntime, in ONNX's reference, and from exported SDPA."""

import functools
from dataclasses import replace

import torch

from sdpa_harness.backends.spec import BASIC_SUPPORT, SLIDING_WINDOWS
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = f"{__name__}.onnx_attention"
_SUPPORT = replace(
    BASIC_SUPPORT,
    gradients=False,
    conventions=Conventions(unfused=True),  # Each intermediate result is rounded to the dtype.
    features=(  # These are options of the operator, as sdpa_cases.axes names them, and one form of mask.
        *(*SLIDING_WINDOWS, "offset", "softcap", "past", "mask_keys", "merged_heads", "scores", "softmax", "opset"),
        *("rotary", "rotary_dim", "position_ids", "a 1-D mask"),
    ),
)


def _needs_provider(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    from sdpa_harness.libraries.onnx.onnx_attention import runtime_provider

    return None if runtime_provider(device) else f"onnxruntime has no provider for {device} here"


def _needs_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"runs on the device cpu, and the device is {device}"


_onnx = functools.partial(LibraryBackend, support=_SUPPORT, suites=("onnx",), extra="onnx", packages=("onnx",))
_runtime = functools.partial(_onnx, packages=("onnx", "onnxruntime"), why_unusable=_needs_provider)

BACKENDS = [
    _onnx("onnx-torch", "torch.onnx.ops", f"{_ADAPTER}:onnx_torch", oldest_torch="2.8"),
    _runtime("onnxruntime", "ONNX Attention in onnxruntime", f"{_ADAPTER}:onnxruntime"),
    _onnx("onnx-reference", "ONNX Attention in onnx.reference", f"{_ADAPTER}:onnx_reference", why_unusable=_needs_cpu),
    _runtime(
        "onnx-export",
        "SDPA, exported to onnxruntime",
        f"{_ADAPTER}:onnx_export",
        support=replace(_SUPPORT, features=("opset",)),
        packages=("onnx", "onnxruntime", "onnxscript"),
        oldest_torch="2.8",
    ),
]
