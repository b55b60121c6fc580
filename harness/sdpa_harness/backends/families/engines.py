"""Lists the backends for packed requests: serving engines' kernels, and torch's dense ones on gathered requests."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer
from sdpa_harness.backends.families import torch_sdpa
from sdpa_harness.backends.library import COMPILE_FACTOR
from sdpa_harness.backends.packed import PackedBackend, PackedSupport
from sdpa_harness.backends.torch_dispatch import KernelWatch
from sdpa_harness.libraries.pytorch import packed_attention


class _VarlenWatch(KernelWatch):
    """Looks inside varlen_attn's operator too, since that is where torch chooses the kernel."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ != "_varlen_attn":
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))


class _Engine(PackedBackend):
    watch = KernelWatch
    suites: tuple[str, ...] = ("decode", "huge", "fenced")

    def __init__(
        self, name: str, description: str, function: Callable[..., Any], replay: str = "any", backward: bool = False
    ) -> None:
        """`replay` is "nothing" for a function that reads its lengths on the host, which a graph cannot capture."""
        super().__init__(function, PackedSupport(replay, backward=backward))
        self.name, self.description, self.function_name = (
            name,
            description,
            f"{function.__module__}:{function.__name__}",
        )

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        def watched(*arguments: Any) -> None:
            with self.watch(answer):
                self._function(*arguments)

        return watched


class _Gathered(_Engine):
    def __init__(self, dense: torch_sdpa.TorchBackend) -> None:
        takes_no_mask = dense.forced_kernel == "flash"
        function = packed_attention.gather_each if takes_no_mask else packed_attention.gather
        replay = "nothing" if takes_no_mask else "any"
        super().__init__(
            f"gather-{dense.name}", f"requests, gathered for {dense.name}", function, replay, backward=True
        )
        self._dense, self.forced_kernel, self.sdpa_flag = dense, dense.forced_kernel, dense.sdpa_flag

    def why_unavailable(self, device: torch.device) -> str | None:
        return self._dense.why_unavailable(device)

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        return functools.partial(self._function, sdpa=self._dense.attention(answer, problem))


class _Varlen(_Engine):
    watch = _VarlenWatch

    def why_unavailable(self, device: torch.device) -> str | None:
        found = find_spec("torch.nn.attention.varlen")
        return torch_sdpa.FLASH.why_unavailable(device) if found else "needs torch 2.10 or later"


class _Vllm(_Engine):
    suites, packages, time_factor = (), ("vllm", "triton"), COMPILE_FACTOR

    def why_unavailable(self, device: torch.device) -> str | None:
        found = all(map(find_spec, self.packages))
        return None if found else "needs vllm: pip install triton regex && pip install --no-deps vllm"

    def kernel(self, answer: Answer, problem: Problem) -> Callable[..., Any]:
        def named(query: torch.Tensor, *rest: Any, **features: Any) -> None:
            self._function(query, *rest, **features)
            answer.kernel = "triton-interpreter" if query.is_cpu else "triton"

        return named


BACKENDS = [
    *(_Gathered(dense) for dense in torch_sdpa.BACKENDS if dense.forced_kernel),
    _Engine("nested", "SDPA on jagged nested tensors", packed_attention.nested, replay="nothing"),
    _Varlen("varlen", "torch's varlen_attn", packed_attention.varlen),
    _Vllm("vllm", "vLLM's Triton kernel", packed_attention.vllm),
]
