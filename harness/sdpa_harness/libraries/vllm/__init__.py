"""The backend for vLLM's Triton kernel, which runs packed requests (variable-length sequences in one batch)."""

from dataclasses import replace
from importlib.util import find_spec

import torch

from sdpa_harness.backends.packed import BATCH_FEATURES, PACKED_CALLS, PackedBackend
from sdpa_harness.backends.spec import COMPILE_FACTOR

_PACKAGES = ("vllm", "triton")


def _why_unusable(device: torch.device) -> str | None:
    is_installed = all(map(find_spec, _PACKAGES))
    return None if is_installed else "needs vllm: pip install triton regex && pip install --no-deps vllm"


BACKENDS = [
    PackedBackend(
        "vllm",
        "vLLM's Triton kernel",
        f"{__name__}.vllm_attention:attention",
        replace(PACKED_CALLS, features=(*BATCH_FEATURES, "alibi", "sinks", "fp8_cache")),
        packages=_PACKAGES,
        why_unusable=_why_unusable,
        kernel_name=lambda device: "triton-interpreter" if device.type == "cpu" else "triton",
        time_factor=COMPILE_FACTOR,
    )
]
