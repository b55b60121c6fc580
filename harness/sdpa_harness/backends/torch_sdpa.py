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

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import call_options
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.errors import one_line
from sdpa_harness.guards.calls import Attention, is_causal_bias

HAS_GQA = "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)

_KERNEL_OF_OP = {
    "_safe_softmax": "math",
    "_softmax": "math",
    "_scaled_dot_product_attention_math_for_mps": "math",
    "_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_efficient_attention_forward": "efficient",  # a lower-right causal bias calls it directly
    "_scaled_dot_product_flash_attention": "flash",
    "_flash_attention_forward": "flash",  # nested tensors call it directly
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_fused_attention_overrideable": "overrideable",
    "_varlen_attn": "varlen",
}
_CAN_BE_ASKED = ("cpu", "cuda", "xpu")  # which kernel torch would choose


@dataclass(frozen=True)
class _Fused:
    flag: str  # in SDPBackend
    heading: str  # how torch starts its list of reasons against this kernel


_FUSED = {
    "cpu": _Fused("FLASH_ATTENTION", "flash"),
    "efficient": _Fused("EFFICIENT_ATTENTION", "memory efficient"),
    "flash": _Fused("FLASH_ATTENTION", "flash"),
    "cudnn": _Fused("CUDNN_ATTENTION", "cudnn"),
    "overrideable": _Fused("OVERRIDEABLE", "overrideable"),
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
        name = self.forced_kernel
        if name is None:
            return None
        if needed := _needed_device(name, device):
            return f"needs {needed}, and the device is {device}"
        if device.type not in ("cpu", "cuda"):
            return self._why_not_reached(device)
        if self._fused is None:
            return None
        with self._forced():
            return refusal(self._fused.heading, *_plainest_call(device))

    def _why_not_reached(self, device: torch.device) -> str | None:
        """Other accelerators may ignore torch's switches, and run the kernel that they always do."""
        try:
            with self._forced(), _declining(self._fused.heading if self._fused else ""), _StopAtKernel():
                F.scaled_dot_product_attention(*_plainest_call(device))
        except _Reached as reached:
            kernel = str(reached)
            return None if kernel == self.forced_kernel else f"torch runs {kernel} in its place on {device}"
        except Exception as error:  # each accelerator refuses in a way of its own
            return one_line(error).removeprefix("Declined: ") if self._fused else None
        return f"torch runs no kernel that can be recognised on {device}"

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        if self.forced_kernel:
            return self._fused is None
        return default_kernel(case, device) == "math"

    @contextlib.contextmanager
    def unwatched(self, problem: Problem) -> Iterator[Attention]:
        with self._forced(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield F.scaled_dot_product_attention

    def attention(self, answer: Answer, problem: Problem) -> Attention:
        def call(*tensors: Any, **options: Any) -> torch.Tensor:
            if not HAS_GQA and options.pop("enable_gqa", False):
                raise Declined(f"torch {torch.__version__} has no enable_gqa")
            heading = self._fused.heading if self._fused else ""
            with self._forced():
                # torch cannot be asked about a causal bias, and may still refuse a call that it said it would take.
                can_ask = tensors[0].device.type in _CAN_BE_ASKED and not is_causal_bias(options.get("attn_mask"))
                if answer.watched and heading and can_ask and (reason := refusal(heading, *tensors, **options)):
                    raise Declined(reason)
                with _declining(heading) if heading else contextlib.nullcontext():
                    if answer.watched:
                        return _watched_call(answer, *tensors, **options)
                    return F.scaled_dot_product_attention(*tensors, **options)

        return call

    def _forced(self) -> contextlib.AbstractContextManager[Any]:
        if self.forced_kernel is None:
            return contextlib.nullcontext()
        return sdpa_kernel(getattr(SDPBackend, self._fused.flag) if self._fused else SDPBackend.MATH)


def _needed_device(kernel: str, device: torch.device) -> str | None:
    """What the kernel needs, where this device is certain not to have it."""
    if kernel == "overrideable" and device.type in ("cpu", "cuda"):
        return "XPU or another accelerator with a kernel of its own"
    if kernel == "cpu":
        return None if device.type == "cpu" else "the device cpu"
    return "a CUDA or ROCm device or another accelerator" if kernel != "math" and device.type == "cpu" else None


def _plainest_call(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tensor = torch.empty(1, 2, 128, 64, dtype=torch.float16, device=device)
    return tensor, tensor, tensor


def default_kernel(case: Case, device: torch.device) -> str | None:
    problem, rows = case.problem, {}
    for name, placement in case.call_placements().items():  # one row stands for each tensor
        dtype = torch_dtype(problem.mask_dtype if name == "mask" else problem.dtype)
        row = torch.empty_strided(placement.shape[-1:], (min(placement.strides[-1], 2),), dtype=dtype, device=device)
        rows[name] = row.expand(placement.shape).requires_grad_(name in problem.gradients.values())
    options = call_options(problem, rows.get("mask"))
    if not HAS_GQA:
        options.pop("enable_gqa", None)
    return chosen_kernel(rows["q"], rows["k"], rows["v"], **options)


def chosen_kernel(query: torch.Tensor, *tensors: Any, **options: Any) -> str | None:
    """The kernel that torch would choose for a call, where it can be asked."""
    if query.device.type not in _CAN_BE_ASKED:
        return None
    try:
        flag = SDPBackend(torch._fused_sdp_choice(query, *tensors, **options))
    except IndexError:  # A 1-D mask raises it in the test for the fused CPU kernel, which cuDNN's shares.
        return {"cpu": "cpu", "cuda": "cudnn"}.get(query.device.type)
    except NotImplementedError:  # an XPU build from before torch 2.7
        return None
    fused = (name for name, each in _FUSED.items() if each.flag == flag.name and not _needed_device(name, query.device))
    return next(fused, "math")


def _watched_call(answer: Answer, *tensors: Any, **options: Any) -> torch.Tensor:
    answer.kernel = None
    try:
        with KernelWatch(answer):
            return F.scaled_dot_product_attention(*tensors, **options)
    except RuntimeError:
        if answer.kernel != "math":
            raise
    # Any dispatch mode makes MATH add the mask out of place, which in torch 2.4 can raise where a plain call does not.
    return F.scaled_dot_product_attention(*tensors, **options)


def refusal(heading: str, *tensors: Any, **options: Any) -> str | None:
    """Ask torch whether the one enabled kernel takes the call. Returns its reason if not."""
    try:
        with _declining(heading):
            torch._fused_sdp_choice(*tensors, **options)
    except Declined as declined:
        return str(declined)
    return None


@contextlib.contextmanager
def _declining(heading: str) -> Iterator[None]:
    with _all_warnings() as caught:
        try:
            yield
        except RuntimeError as error:
            if not str(error).startswith(("No available kernel", "No viable backend")):
                raise
            raise Declined(reason_under(heading, (str(warning.message) for warning in caught))) from None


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


class QuickMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports Dynamo here, which takes seconds


class KernelWatch(QuickMode):
    """Notes which attention kernel the dispatcher reaches."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._answer.kernel = _kernel_of(func) or self._answer.kernel
        return func(*args, **(kwargs or {}))


class _Reached(Exception):
    """Its message is the name of a kernel."""


class _StopAtKernel(QuickMode):
    """Raises in place of the first attention kernel, since a fault there would end the planning of a run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel := _kernel_of(func):
            raise _Reached(kernel)
        return func(*args, **(kwargs or {}))


def _kernel_of(func: Any) -> str | None:
    op: str = func.overloadpacket.__name__
    return _KERNEL_OF_OP.get(op, op if "attention" in op else None)
