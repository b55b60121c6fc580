"""torch's own kernels, reached through the public call."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.guards.layout import Attention

HAS_GQA = "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)

_KERNEL_OF_OP = {
    "_safe_softmax": "math",
    "_softmax": "math",
    "_scaled_dot_product_attention_math_for_mps": "math",
    "_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_cudnn_attention": "cudnn",
}


@dataclass(frozen=True)
class _Fused:
    flag: SDPBackend
    device_type: str
    heading: str  # how torch starts its list of reasons against this kernel


_FUSED = {
    "cpu": _Fused(SDPBackend.FLASH_ATTENTION, "cpu", "flash"),
    "efficient": _Fused(SDPBackend.EFFICIENT_ATTENTION, "cuda", "memory efficient"),
    "flash": _Fused(SDPBackend.FLASH_ATTENTION, "cuda", "flash"),
    "cudnn": _Fused(SDPBackend.CUDNN_ATTENTION, "cuda", "cudnn"),
}


class TorchBackend(SdpaBackend):
    def __init__(self, name: str) -> None:
        self.forced_kernel = None if name == "default" else name
        self._fused = _FUSED.get(name)
        self._unavailable: dict[torch.device, str | None] = {}

    def why_unavailable(self, device: torch.device) -> str | None:
        if device not in self._unavailable:
            self._unavailable[device] = self._probe(device)
        return self._unavailable[device]

    def _probe(self, device: torch.device) -> str | None:
        if self._fused is None:
            return None
        if device.type != self._fused.device_type:
            needed = "a CUDA or ROCm device" if self._fused.device_type == "cuda" else "the device cpu"
            return f"needs {needed}, and the device is {device}"
        plainest = torch.empty(1, 2, 128, 64, dtype=torch.float16, device=device)
        with self._forced():
            return refusal(self._fused.heading, plainest, plainest, plainest)

    def attention(self, answer: Answer) -> Attention:
        def call(*tensors: Any, **options: Any) -> torch.Tensor:
            if not HAS_GQA and options.pop("enable_gqa", False):
                raise Declined(f"torch {torch.__version__} has no enable_gqa")
            with self._forced():
                if self._fused and (reason := refusal(self._fused.heading, *tensors, **options)):
                    raise Declined(reason)
                with KernelWatch(answer):
                    return F.scaled_dot_product_attention(*tensors, **options)

        return call

    def _forced(self) -> contextlib.AbstractContextManager[Any]:
        if self.forced_kernel is None:
            return contextlib.nullcontext()
        return sdpa_kernel(self._fused.flag if self._fused else SDPBackend.MATH)


def refusal(heading: str, *tensors: Any, **options: Any) -> str | None:
    """Ask torch whether the one enabled kernel takes the call. Returns its reason if not."""
    with _all_warnings() as caught:
        try:
            torch._fused_sdp_choice(*tensors, **options)
        except RuntimeError as error:
            if not str(error).startswith(("No available kernel", "No viable backend")):
                raise
        else:
            return None
    return reason_under(heading, (str(warning.message) for warning in caught))


def reason_under(heading: str, messages: Iterable[str]) -> str:
    """torch lists its reasons kernel by kernel, the disabled ones included."""
    reasons, relevant = [], True
    for message in messages:
        text = " ".join(re.sub(r"\(Triggered internally.*", "", message, flags=re.DOTALL).split())
        if text.endswith("not used because:"):
            relevant = text.lower().startswith(heading)
        elif relevant and "runtime disabled" not in text:
            reasons.append(text)
    return " ".join(dict.fromkeys(reasons)) or "torch gave no reason"


@contextlib.contextmanager
def _all_warnings() -> Iterator[list[warnings.WarningMessage]]:
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # some reasons are otherwise given once in a process
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        torch.set_warn_always(before)


class KernelWatch(TorchDispatchMode):
    """Notes which attention kernel the dispatcher reaches."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answer = answer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports Dynamo here, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket.__name__
        if op in _KERNEL_OF_OP or "attention" in op:
            self._answer.kernel = _KERNEL_OF_OP.get(op, op)
        return func(*args, **(kwargs or {}))
