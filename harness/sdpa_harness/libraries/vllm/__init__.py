"""The backend for vLLM's Triton kernel, which runs packed requests."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.backends import Answer
from sdpa_harness.backends.packed import BATCH_FEATURES, PACKED_CALLS, PackedBackend
from sdpa_harness.backends.spec import COMPILE_FACTOR

_PACKAGES = ("vllm", "triton")


def _why_unusable(device: torch.device) -> str | None:
    is_installed = all(map(find_spec, _PACKAGES))
    return None if is_installed else "needs vllm: pip install triton regex && pip install --no-deps vllm"


class _Vllm(PackedBackend):
    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        def named(query: torch.Tensor, *rest: Any, **features: Any) -> None:
            self.load_function()(query, *rest, **features)
            answer.kernel = "triton-interpreter" if query.is_cpu else "triton"

        return named


BACKENDS = [
    _Vllm(
        "vllm",
        "vLLM's Triton kernel",
        f"{__name__}.vllm_attention:attention",
        replace(PACKED_CALLS, features=(*BATCH_FEATURES, "alibi", "sinks", "fp8_cache")),
        packages=_PACKAGES,
        why_unusable=_why_unusable,
        time_factor=COMPILE_FACTOR,
    )
]
