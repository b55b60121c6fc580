"""Lists the backends for ONNX's Attention: torch, onnxruntime, ONNX's own reference, and exported SDPA."""

import functools
from dataclasses import replace

import torch

from sdpa_harness.backends.library import PLAIN_CALLS, WINDOWS, LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = "sdpa_harness.libraries.onnx.onnx_attention"
_SUPPORT = replace(
    PLAIN_CALLS,
    gradients=False,
    conventions=Conventions(unfused=True),
    features=(
        *(*WINDOWS, "offset", "softcap", "past", "mask_keys", "merged_heads", "scores", "softmax", "opset"),
        *("rotary", "rotary_dim", "position_ids", "a 1-D mask"),
    ),
)


def _why_no_provider(device: torch.device) -> str | None:
    from sdpa_harness.libraries.onnx.onnx_attention import runtime_provider

    return None if runtime_provider(device) else f"onnxruntime has no provider for {device} here"


_onnx = functools.partial(LibraryBackend, support=_SUPPORT, suites=("onnx",), extra="onnx", packages=("onnx",))
_runtime = functools.partial(_onnx, packages=("onnx", "onnxruntime"), why_not_on_accelerator=_why_no_provider)

BACKENDS = [
    _onnx("onnx-torch", "torch.onnx.ops", f"{_ADAPTER}:onnx_torch", oldest_torch="2.8"),
    _runtime("onnxruntime", "ONNX Attention in onnxruntime", f"{_ADAPTER}:onnxruntime"),
    _onnx(
        "onnx-reference",
        "ONNX Attention in onnx.reference",
        f"{_ADAPTER}:onnx_reference",
        why_not_on_accelerator=lambda device: f"runs on the device cpu, and the device is {device}",
    ),
    _runtime(
        "onnx-export",
        "SDPA, exported to onnxruntime",
        f"{_ADAPTER}:onnx_export",
        support=replace(_SUPPORT, features=("opset",)),
        packages=("onnx", "onnxruntime", "onnxscript"),
        oldest_torch="2.8",
    ),
]
