"""Makes a backend of each entry in diffusers' and transformers' registries of attention functions.

Those libraries take seconds to import, so that happens only when one of these backends is named or listed.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from sdpa_cases import Case
from sdpa_cases.axes import DTYPES
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.problem import Problem
from sdpa_harness.backends import process_state
from sdpa_harness.backends.base import Answer, Backend
from sdpa_harness.backends.families import torch_sdpa
from sdpa_harness.backends.library import PLAIN_CALLS, LibraryBackend
from sdpa_harness.backends.shape_limits import LimitedSupport
from sdpa_harness.backends.support import Objection, Support
from sdpa_harness.backends.torch_dispatch import KernelWatch, declining_with_reason
from sdpa_harness.backends.user import declining
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.guards.calls import Attention
from sdpa_harness.libraries import refusals
from sdpa_harness.libraries.flash_attn import flash_attention
from sdpa_harness.oracle.conventions import Conventions

BACKENDS: list[Backend] = []  # `backend_of` makes them on demand.
PLUGINS = "SDPA_HARNESS_REGISTER"  # This variable names the modules that register further entries.

_CALLS = LimitedSupport(masks=PLAIN_CALLS.masks, unusual_calls=False)
_HEAD_DIMS = range(1, 513)
_KERNEL_PACKAGES = ("flash_attn", "flash_attn_interface", "xformers", "sageattention", "kernels", "torch_npu")
_FEATURES = {"sliding_window": ("left", "right"), "softcap": ("softcap",), "s_aux": ("sinks",)}
_TORCH = {backend.name: backend for backend in torch_sdpa.BACKENDS}


@dataclass(frozen=True)
class _Kernel:
    """What is documented of the kernel behind an entry. A registry itself does not tell."""

    what: str
    support: Support = _CALLS
    device: str | None = None  # This is a type of device, or "gpu" for any but the CPU.
    sdpa: str | None = None  # The entry calls torch's SDPA as this backend of ours does.
    label: str | None = None  # This is recorded as the kernel that ran, since the entry has no other.
    is_flash_attn: bool = False  # The entry calls the flash-attn package, which tells which kernels it has.
    may_reach_torch: bool = False  # The entry's package calls torch's fused kernels for some calls.
    why_unjudged: str | None = None


def _with(**conventions: Any) -> LimitedSupport:
    return replace(_CALLS, conventions=Conventions(**conventions))


def _v_in_fp16(problem: Problem) -> Iterator[Objection]:
    """The kernel casts a bf16 V to fp16, so it has the range of a kernel that multiplies in fp16."""
    return _with(precision="fp16").objections(problem)


def _self_attention(problem: Problem) -> Iterator[Objection]:
    if problem.q_len != problem.kv_len:
        yield Objection("unequal lengths", [{"q_len": problem.kv_len}])


def _sage(precision: str, **limited: Any) -> _Kernel:
    support = replace(_with(precision=precision), dtypes=_HALF, gradients=False)
    return _Kernel("SageAttention", replace(support, **limited), "cuda")


_HALF = ("fp16", "bf16")
_AFTER_A_CACHE = _with(causal="bottom_right")
_FLASH = _Kernel("FlashAttention", replace(_AFTER_A_CACHE, dtypes=_HALF), "gpu")
_FLASH_2 = replace(_FLASH, is_flash_attn=True)
_FORWARD_OF_FLASH = replace(_FLASH, support=replace(_FLASH.support, gradients=False))
# diffusers hands any other call to torch's SDPA, where the budget of fp8 would excuse almost anything.
_AITER_SAGE = _sage("fp8", dtypes=("bf16",), head_dims=(128,), masks=(), gqa=False, limits=(_self_attention,))
_PAGED_EAGER = replace(
    _with(causal="bottom_right", empty_rows="undefined", unfused=True), gradients=False, dropout=False
)

# The first pattern that matches the whole name of an entry describes it. These tables add no entry.
_KERNELS = {
    "diffusers": {
        "native": _Kernel("torch's own choice", sdpa="default"),
        "_native_math": _Kernel("torch's unfused kernel", sdpa="math"),
        "_native_flash": _Kernel("torch's flash kernel, or its fused CPU kernel", sdpa="flash"),
        "_native_efficient": _Kernel("torch's memory-efficient kernel", sdpa="efficient"),
        "_native_cudnn": _Kernel("cuDNN attention", sdpa="cudnn"),
        "_native_npu": _Kernel("Ascend's npu_fusion_attention", _with(empty_rows="undefined"), "npu"),
        "_native_xla": _Kernel("torch_xla's flash attention", device="xla"),
        "flex": _Kernel("flex_attention, not compiled", label="flex-eager"),
        "xformers": _Kernel("xformers", _with(empty_rows="undefined"), "gpu", may_reach_torch=True),
        "sage_blackwell.*": replace(_sage("fp8"), why_unjudged="multiplies in FP4, for which there is no budget"),
        "sage_varlen|_sage_.*_pv_fp16.*": _sage("int8", limits=(_v_in_fp16,)),
        "aiter_sage_hub": _AITER_SAGE,
        "_?sage.*": _sage("fp8"),  # These multiply the weights and V in fp8 on a GPU that can.
        "flash|flash_varlen": _FLASH_2,
        "_flash_3": _FORWARD_OF_FLASH,  # diffusers wraps it in an operator that has no backward.
        "_?flash.*": _FLASH,
        "aiter_fa2_hub": replace(_FORWARD_OF_FLASH, what="aiter's FlashAttention", device="cuda"),
        "aiter.*": replace(_FLASH, what="aiter's FlashAttention", device="cuda"),
        ".*": _Kernel(""),
    },
    "transformers": {
        "sdpa": _Kernel("torch's own choice", _AFTER_A_CACHE, sdpa="default"),
        "flex_attention": _Kernel("flex_attention, compiled", _AFTER_A_CACHE, label="flex"),
        "flash_attention_2": _FLASH_2,
        r"flash_attention_\d": _FLASH,
        r"paged\|eager": _Kernel("continuous batching's unfused attention", _PAGED_EAGER),
        ".*": _Kernel("", _AFTER_A_CACHE),
    },
}
_DEVICES = {"gpu": "a GPU", "cuda": "a CUDA or ROCm device", "npu": "an Ascend NPU", "xla": "an XLA device"}


def documented_kernel(library: str, entry: str) -> _Kernel:
    return next(each for pattern, each in _KERNELS[library].items() if re.fullmatch(pattern, entry))


def function_of(library: str) -> str:
    """Returns the adapter as `module:function`. It takes the registry's name as the keyword `entry`."""
    return f"sdpa_harness.libraries.{library}.{library}_attention:attention"


def plugins() -> list[str]:
    return os.environ.get(PLUGINS, "").replace(",", " ").split()


class _Absent(LibraryBackend):
    """Stands for any entry of a library that cannot be imported."""

    def __init__(self, name: str, library: str, reason: str) -> None:
        super().__init__(name, f"each entry of the registry of {library}", function_of(library))
        self._reason = reason

    def why_unavailable(self, device: torch.device) -> str | None:
        return self._reason


class _Entry(LibraryBackend):
    def __init__(self, library: str, adapter: ModuleType, entry: str) -> None:
        kernel = documented_kernel(library, entry)
        function = adapter.entries()[entry]
        what = kernel.what or f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"
        narrowed = _within_constraints if library == "diffusers" else _with_features
        super().__init__(
            f"{library}-{entry}",
            f"{what}, through {library}",
            function_of(library),
            narrowed(kernel.support, adapter, entry),
            packages=(library, *(_KERNEL_PACKAGES if kernel.device else ())),
        )
        self._adapter, self._entry, self._kernel = adapter, entry, kernel
        self.chooses_a_kernel = kernel.sdpa == "default"
        self._unavailable: dict[torch.device, str | None] = {}

    def why_unavailable(self, device: torch.device) -> str | None:
        if device not in self._unavailable:
            lacking = self._why_not_on(device)
            # Without the device, the library's own answer adds only whether a package is missing too.
            asked = self._adapter.why_unusable(self._entry, device)
            reasons = (self._kernel.why_unjudged, lacking, None if lacking and "device" in (asked or "") else asked)
            self._unavailable[device] = "; ".join(filter(None, reasons)) or None
        return self._unavailable[device]

    def _why_not_on(self, device: torch.device) -> str | None:
        if torchs := self._torchs(device):
            return torchs.why_unavailable(device)
        needed = self._kernel.device
        if needed in (None, device.type) or (needed == "gpu" and device.type != "cpu"):
            return None
        return f"needs {_DEVICES[str(needed)]}, and the device is {device}"

    def _torchs(self, device: torch.device) -> torch_sdpa.TorchBackend | None:
        """One switch of torch's forces both the flash kernel and the fused CPU kernel."""
        name = self._kernel.sdpa
        return _TORCH["cpu" if (name, device.type) == ("flash", "cpu") else name] if name else None

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        if torchs := self._torchs(device):
            return torchs.is_unfused(case, device)
        return self.support.conventions.unfused or self._kernel.label == "flex-eager"

    def _label(self, device: torch.device) -> str | None:
        if self._kernel.is_flash_attn and device.type != "npu":  # There transformers has kernels of its own.
            return flash_attention.kernel_name(device)
        return self._kernel.label

    def attention(self, answer: Answer, problem: Problem) -> Attention:
        adapted = functools.partial(super().attention(answer, problem), entry=self._entry)

        def call(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
            device = tensors[0].device
            seen, torchs = Answer(kernel=self._label(device) or answer.kernel), self._torchs(device)
            with contextlib.ExitStack() as stack:
                stack.callback(lambda: setattr(answer, "kernel", seen.kernel))
                if torchs and not torchs.takes_every_call:
                    stack.enter_context(declining_with_reason(torchs._heading))
                # Other entries may compile, which a dispatch mode would prevent.
                if (torchs or self._kernel.may_reach_torch) and answer.watched:
                    stack.enter_context(KernelWatch(seen))
                return adapted(*tensors, **options)

        return call

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        with declining(), refusals.declining(*(() if self._kernel.sdpa else refusals.BEHIND_REGISTRIES)):
            return super().backward(out, leaves, grad_out)


def _within_constraints(support: Support, adapter: ModuleType, entry: str) -> Support:
    """Asks diffusers' constraints for the dtypes and head dims, so that suites can be fitted to them."""

    def example(dtype: str, size: int) -> torch.Tensor:
        return torch.empty(1, 2, 2, size, dtype=torch_dtype(dtype), device="meta")

    dtypes = adapter.admitted(entry, support.dtypes or list(DTYPES), lambda dtype: example(dtype, 64))
    sizes = adapter.admitted(entry, support.head_dims or _HEAD_DIMS, lambda size: example(dtypes[0], size))
    return replace(support, dtypes=tuple(dtypes), head_dims=tuple(sizes) if len(sizes) < len(_HEAD_DIMS) else None)


def _with_features(support: Support, adapter: ModuleType, entry: str) -> Support:
    honoured = adapter.keywords(entry)
    features = (feature for keyword, named in _FEATURES.items() if keyword in honoured for feature in named)
    return replace(support, features=("and_causal", *features))


@functools.cache
def _adapter(library: str) -> ModuleType | str:
    """Returns the library's adapter, or why there is none."""
    if not importlib.util.find_spec(library):
        return f"needs {library}: pip install 'sdpa-harness[models]'"
    try:
        return importlib.import_module(function_of(library).partition(":")[0])
    except Exception as error:
        return f"{library} cannot be imported ({one_line(error)}): pip install --upgrade 'sdpa-harness[models]'"


def _import_plugins() -> None:
    for module in plugins():
        before = process_state.read()
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot import {module}, which {PLUGINS} names: {one_line(error)}") from None
        if changes := process_state.changes_since(before):
            raise UsageError(f"importing {module} {' and '.join(changes)}, which would spoil every check")


def names_in(library: str) -> list[str]:
    """Returns the names of the library's backends. If it is missing, one name stands for them all."""
    if isinstance(adapter := _adapter(library), str):
        return [f"{library}-NAME"]
    _import_plugins()
    return [f"{library}-{entry}" for entry in adapter.entries()]


def backend_of(library: str, name: str) -> Backend:
    if isinstance(adapter := _adapter(library), str):
        return _Absent(name, library, adapter)
    if name not in (names := names_in(library)):
        hint = f"for an entry of your own, name the module that registers it in {PLUGINS}"
        raise UsageError(f"unknown backend {name!r}; choose from {', '.join(names)}; {hint}")
    return _Entry(library, adapter, name.removeprefix(f"{library}-"))
