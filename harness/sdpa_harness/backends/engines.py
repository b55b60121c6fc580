"""The built-in backends for packed requests."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.adapters import packed_attention
from sdpa_harness.backends import LIBRARIES
from sdpa_harness.backends.base import Answer
from sdpa_harness.backends.library import COMPILE_FACTOR
from sdpa_harness.backends.packed import Claims, PackedBackend
from sdpa_harness.backends.torch_sdpa import KernelWatch, TorchBackend

_READS_LENGTHS_ON_THE_HOST = ("nested", "gather_each")


class EngineBackend(PackedBackend):
    def __init__(self, name: str) -> None:
        function = LIBRARIES[name].function
        claims = Claims("nothing" if function in _READS_LENGTHS_ON_THE_HOST else "any")
        super().__init__(getattr(packed_attention, function), claims)
        self._name = name
        self.forced_kernel = LIBRARIES[name].kernel
        self._dense = TorchBackend(self.forced_kernel) if self.forced_kernel else None
        self.time_factor = COMPILE_FACTOR if name == "vllm" else 1

    def why_unavailable(self, device: torch.device) -> str | None:
        if self._dense:
            return self._dense.why_unavailable(device)
        if self._name == "vllm":
            found = find_spec("vllm") and find_spec("triton")
            return None if found else "needs vllm: pip install triton regex && pip install --no-deps vllm"
        if self._name == "varlen":
            found = find_spec("torch.nn.attention.varlen")
            return TorchBackend("flash").why_unavailable(device) if found else "needs torch 2.10 or later"
        return None

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        if self._dense:
            return functools.partial(self._function, sdpa=self._dense.attention(answer, problem))

        def watched(query: torch.Tensor, *rest: Any) -> None:
            if self._name == "vllm":
                self._function(query, *rest)
                answer.kernel = "triton-interpreter" if query.is_cpu else "triton"
            else:
                with KernelWatch(answer):
                    self._function(query, *rest)

        return watched
