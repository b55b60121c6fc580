"""Asks torch's dispatcher which attention kernel it reaches, and why it refuses one."""

import contextlib
import re
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_harness.backends.base import Answer, Declined

_KERNEL_OF_OP = {
    "_safe_softmax": "math",
    "_softmax": "math",
    "_scaled_dot_product_attention_math_for_mps": "math",
    "_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_efficient_attention_forward": "efficient",  # A lower-right causal bias calls it directly.
    "_scaled_dot_product_flash_attention": "flash",
    "_flash_attention_forward": "flash",  # Nested tensors call it directly.
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_cudnn_attention_forward": "cudnn",  # varlen_attn calls it directly.
    "_scaled_dot_product_fused_attention_overrideable": "overrideable",
    "_varlen_attn": "varlen",
}


def refusal(heading: str, *tensors: Any, **options: Any) -> str | None:
    """Ask torch whether the one enabled kernel takes the call. Returns its reason if not."""
    try:
        with declining_with_reason(heading):
            torch._fused_sdp_choice(*tensors, **options)
    except Declined as declined:
        return str(declined)
    return None


@contextlib.contextmanager
def declining_with_reason(heading: str) -> Iterator[None]:
    with _all_warnings() as caught:
        try:
            yield
        except RuntimeError as error:
            if not str(error).startswith(("No available kernel", "No viable backend")):
                raise
            raise Declined(reason_under(heading, (str(warning.message) for warning in caught))) from None


def reason_under(heading: str, messages: Iterable[str]) -> str:
    """Returns one kernel's reasons from torch's warnings, which list all kernels, the disabled ones included."""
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
    torch.set_warn_always(True)  # Otherwise torch gives some reasons only once in a process.
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        torch.set_warn_always(before)


def form_of_call(*tensors: Any, **options: Any) -> Hashable:
    """Returns all that a kernel can learn of a call to SDPA but its values, or None where that is not plain to see."""
    is_replaced = F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    if is_replaced or torch._C._are_functorch_transforms_active():
        return None
    storages: dict[int, int] = {}
    forms: list[Hashable] = []
    for name, given in (*enumerate(tensors), *sorted(options.items())):
        if type(given) is torch.Tensor:
            storage = given.untyped_storage()
            memory = storages.setdefault(storage.data_ptr(), len(storages)), storage.nbytes(), given.storage_offset()
            forms.append((name, given.dtype, given.shape, given.stride(), given.requires_grad, memory))
        elif isinstance(given, torch.Tensor):  # A subclass, such as a causal bias, dispatches by itself.
            return None
        else:
            forms.append((name, given))
    return tuple(forms)


class QuickMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo here, which takes seconds.


class KernelWatch(QuickMode):
    """Notes which attention kernel the dispatcher reaches."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._answer.kernel = _kernel_of(func) or self._answer.kernel
        return func(*args, **(kwargs or {}))


class KernelReached(Exception):
    """Raised when the dispatcher reaches an attention kernel. The message is that kernel's name."""


class StopAtKernel(QuickMode):
    """Raises in place of the first attention kernel, since a fault there would end the planning of a run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel := _kernel_of(func):
            raise KernelReached(kernel)
        return func(*args, **(kwargs or {}))


def _kernel_of(func: Any) -> str | None:
    op: str = func.overloadpacket.__name__
    return _KERNEL_OF_OP.get(op, op if "attention" in op else None)
