"""Defines the backends for torch's own SDPA kernels, and asks torch which kernel runs and why it refuses a call."""

import contextlib
import functools
import re
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import call_options
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.backends.spec import Support
from sdpa_harness.errors import one_line
from sdpa_harness.guards.built_in import Attention, is_causal_bias, is_enabled

HAS_GQA = "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)
_HAS_SDP_CHOICE = ("cpu", "cuda", "xpu")  # On these devices torch tells which kernel it would choose.
_FASTEST_FIRST = ("cpu", "overrideable", "flash", "cudnn", "efficient", "math")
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
}
_SWITCH_NAMES = {
    "MATH": "math",
    "FLASH_ATTENTION": "flash",
    "EFFICIENT_ATTENTION": "mem_efficient",
    "CUDNN_ATTENTION": "cudnn",
    "OVERRIDEABLE": "overrideable",
}
_SWITCHES = {
    flag: (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"))
    for flag, name in _SWITCH_NAMES.items()
    if hasattr(SDPBackend, flag)
}


class _OnlyKernel:
    """Enables one kernel alone. `sdpa_kernel` does the same, but takes as long as a small call."""

    def __init__(self, flag: str) -> None:
        self._flag = flag

    def __enter__(self) -> None:
        self._before = [(write, read()) for read, write in _SWITCHES.values()]
        for flag, (_, write) in _SWITCHES.items():
            write(flag == self._flag)

    def __exit__(self, *_: object) -> None:
        for write, was_on in self._before:
            write(was_on)


@contextlib.contextmanager
def declining_with_reason(heading: str) -> Iterator[None]:
    """Turns torch's "no kernel" error into Declined, with the reasons that its warnings list under `heading`."""
    warns_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # Otherwise torch gives some reasons only once in a process.
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    except RuntimeError as error:
        if not str(error).startswith(("No available kernel", "No viable backend")):
            raise
        raise Declined(reason_under(heading, (str(warning.message) for warning in caught))) from None
    finally:
        torch.set_warn_always(warns_always)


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


def _call_metadata(*tensors: Any, **options: Any) -> Hashable:
    """Returns all that a kernel can know about an SDPA call except its values, or None if that cannot be seen."""
    is_replaced = F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    if is_replaced or torch._C._are_functorch_transforms_active():
        return None
    storages: dict[int, int] = {}
    metadata: list[Hashable] = []
    for name, given in (*enumerate(tensors), *sorted(options.items())):
        if type(given) is torch.Tensor:
            storage = given.untyped_storage()
            memory = storages.setdefault(storage.data_ptr(), len(storages)), storage.nbytes(), given.storage_offset()
            metadata.append((name, given.dtype, given.shape, given.stride(), given.requires_grad, memory))
        elif isinstance(given, torch.Tensor):  # A subclass, such as a causal bias, dispatches by itself.
            return None
        else:
            metadata.append((name, given))
    return tuple(metadata)


class ModeWithoutDynamo(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo here, which takes seconds.


class KernelWatch(ModeWithoutDynamo):
    """Records which attention kernel the dispatcher reaches. With `stop`, it raises in place of running that kernel."""

    def __init__(self, result: CallResult, *, stop: bool = False) -> None:
        super().__init__()
        self._result, self._stop = result, stop

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op: str = func.overloadpacket.__name__
        if op == "_varlen_attn":  # torch chooses the kernel inside this operator.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        if op in _KERNEL_OF_OP or "attention" in op:
            self._result.kernel = _KERNEL_OF_OP.get(op, op)
            if self._stop:
                raise RuntimeError(f"stopped before {op}")
        return func(*args, **(kwargs or {}))


class SdpaSpy(TorchFunctionMode):
    """Raises in place of a call of SDPA, and records which kernel torch would choose for it."""

    kernel: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention:
            self.kernel = chosen_kernel(*args, **(kwargs or {}))
            raise Declined("stopped before SDPA")
        return func(*args, **(kwargs or {}))


class TorchBackend(SdpaBackend):
    def __init__(self, name: str, description: str, sdpa_flag: str | None = None, heading: str = "") -> None:
        """`heading` is the kernel's name in torch's warnings. Only fused kernels, which can refuse calls, have one."""
        support = Support(invalid_calls=True, replay="any", deterministic=True)
        super().__init__(name, description, "torch.nn.functional:scaled_dot_product_attention", support)
        self.suites = ("decode", "huge", "fenced")
        self.is_plain_sdpa = self.runs_by_default = True
        self.sdpa_flag, self.heading = sdpa_flag, heading
        self.forced_kernel = name if sdpa_flag else None
        self.chooses_a_kernel, self.supports_every_call = not sdpa_flag, not heading
        self.why_unusable = functools.cache(self._probe)

    def _probe(self, device: torch.device) -> str | None:
        if not self.forced_kernel:
            return None
        if needed := _needed_device(self.name, device):
            return f"needs {needed}, and the device is {device}"
        if device.type not in ("cpu", "cuda"):
            return self._why_not_reached(device)
        try:
            if self.heading:
                with self.forcing():
                    torch._fused_sdp_choice(*_simplest_call(device))
        except Declined as declined:
            return str(declined)
        return None

    def _why_not_reached(self, device: torch.device) -> str | None:
        """Returns why forcing the kernel fails, or None. Some accelerators ignore torch's switches and run another."""
        result = CallResult()
        try:
            with self.forcing(), KernelWatch(result, stop=True):  # Running the kernel could crash the process.
                F.scaled_dot_product_attention(*_simplest_call(device))
        except Exception as error:  # Each accelerator raises a different type.
            if kernel := result.kernel:
                return None if kernel == self.forced_kernel else f"torch runs {kernel} in its place on {device}"
            if not self.heading:
                return None
            return str(error) if isinstance(error, Declined) else one_line(error)
        return f"torch runs no kernel that can be recognised on {device}"

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        if self.forced_kernel:
            return not self.heading
        return default_kernel(case, device) == "math"

    @contextlib.contextmanager
    def uninstrumented(self, problem: Problem) -> Iterator[Attention]:
        with self._forced(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield F.scaled_dot_product_attention

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        def call(*tensors: Any, **options: Any) -> torch.Tensor:
            if not HAS_GQA and options.pop("enable_gqa", False):
                raise Declined(f"torch {torch.__version__} has no enable_gqa")
            with self.forcing() if self.heading else self._forced():
                if not result.records_kernel:
                    return F.scaled_dot_product_attention(*tensors, **options)
                # _fused_sdp_choice cannot take a causal bias. A call that passes it may still be refused by SDPA.
                can_ask = tensors[0].device.type in _HAS_SDP_CHOICE and not is_causal_bias(options.get("attn_mask"))
                if self.heading and can_ask:
                    torch._fused_sdp_choice(*tensors, **options)
                return _watched_call(result, *tensors, **options)

        return call

    @contextlib.contextmanager
    def forcing(self) -> Iterator[None]:
        """Within this context, SDPA runs this backend's kernel or raises Declined."""
        with self._forced(), declining_with_reason(self.heading):
            yield

    def _forced(self) -> contextlib.AbstractContextManager[Any]:
        return _OnlyKernel(self.sdpa_flag) if self.sdpa_flag else contextlib.nullcontext()


def _needed_device(kernel: str, device: torch.device) -> str | None:
    """Returns the device that the kernel needs if `device` is certain to lack the kernel, and otherwise None."""
    if kernel == "overrideable" and device.type in ("cpu", "cuda"):
        return "XPU or another accelerator with a kernel of its own"
    if kernel == "cpu":
        return None if device.type == "cpu" else "the device cpu"
    return "a CUDA or ROCm device or another accelerator" if kernel != "math" and device.type == "cpu" else None


def _simplest_call(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tensor = torch.empty(1, 2, 128, 64, dtype=torch.float16, device=device)
    return tensor, tensor, tensor


def default_kernel(case: Case, device: torch.device) -> str | None:
    """Returns the kernel that torch would choose for a case, without allocating its tensors."""
    problem, rows = case.problem, {}
    for name, placement in case.call_placements().items():  # One expanded row stands in for each tensor.
        dtype = torch_dtype(problem.dtype_of(name))
        row = torch.empty_strided(placement.shape[-1:], (min(placement.strides[-1], 2),), dtype=dtype, device=device)
        rows[name] = row.expand(placement.shape).requires_grad_(name in problem.gradients.values())
    options = call_options(problem, rows.get("mask"))
    if not HAS_GQA:
        options.pop("enable_gqa", None)
    return chosen_kernel(rows["q"], rows["k"], rows["v"], **options)


def chosen_kernel(query: torch.Tensor, *tensors: Any, **options: Any) -> str | None:
    """Returns the kernel that torch would choose for a call, or None where torch cannot be asked."""
    if query.device.type not in _HAS_SDP_CHOICE:
        return None
    try:
        flag = SDPBackend(torch._fused_sdp_choice(query, *tensors, **options))
    except IndexError:  # torch's mask check for the fused CPU kernel and for cuDNN raises this on a 1-D mask.
        return {"cpu": "cpu", "cuda": "cudnn"}.get(query.device.type)
    except NotImplementedError:  # XPU builds before torch 2.7 raise this.
        return None
    for backend in BACKENDS:
        if backend.sdpa_flag == flag.name and not _needed_device(backend.name, query.device):
            return backend.name
    return "math"


def why_not_faster(kernel: str, query: torch.Tensor, *tensors: Any, **options: Any) -> str:
    """Returns torch's reasons for passing over each kernel that is usually faster than the one that ran."""
    if kernel not in _FASTEST_FIRST or query.device.type not in _HAS_SDP_CHOICE:
        return ""
    reasons = []
    for name in _FASTEST_FIRST[: _FASTEST_FIRST.index(kernel)]:
        if BY_NAME[name].why_unavailable(query.device):
            continue
        if not is_enabled("flash" if name == "cpu" else name):
            reasons.append(f"{name}: the program has turned it off")
            continue
        try:
            with contextlib.suppress(IndexError, RuntimeError), BY_NAME[name].forcing():
                torch._fused_sdp_choice(query, *tensors, **options)
        except Declined as declined:
            reasons.append(f"{name}: {declined}")
    return "; ".join(reasons)


def _watched_call(result: CallResult, *tensors: Any, **options: Any) -> torch.Tensor:
    result.kernel, result.arguments = None, _call_metadata(*tensors, **options)
    try:
        with KernelWatch(result):
            return F.scaled_dot_product_attention(*tensors, **options)
    except RuntimeError:
        if result.kernel != "math":
            raise
    # Any dispatch mode makes MATH add the mask out of place, which in torch 2.4 can raise where a plain call does not.
    return F.scaled_dot_product_attention(*tensors, **options)


BACKENDS = [
    TorchBackend("math", "torch's unfused kernel", "MATH"),
    TorchBackend("cpu", "torch's fused CPU kernel", "FLASH_ATTENTION", "flash"),
    TorchBackend("efficient", "memory-efficient attention", "EFFICIENT_ATTENTION", "memory efficient"),
    TorchBackend("flash", "flash attention", "FLASH_ATTENTION", "flash"),
    TorchBackend("cudnn", "cuDNN attention", "CUDNN_ATTENTION", "cudnn"),
    TorchBackend(
        "overrideable", "an accelerator's own fused kernel, such as oneDNN on XPU", "OVERRIDEABLE", "overrideable"
    ),
    TorchBackend("default", "torch's own choice, which is what models get"),
]
BY_NAME = {backend.name: backend for backend in BACKENDS}
