"""Makes a backend of each entry in a library's registry of attention functions, as diffusers and transformers have.

Those libraries take seconds to import, so that happens only when one of these backends is named or listed.
"""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from sdpa_cases import Case
from sdpa_cases.errors import unknown
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs
from sdpa_harness.backends import Backend, CallResult, declining, process_state, torch_kernels
from sdpa_harness.backends.spec import BASIC_SUPPORT, Support
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.guards.built_in import Attention
from sdpa_harness.libraries import refusals
from sdpa_harness.libraries.flash_attn import flash_attention
from sdpa_harness.oracle.conventions import Conventions

PLUGINS = "SDPA_HARNESS_REGISTER"  # This variable names the modules that register further entries.
_KERNEL_PACKAGES = ("flash_attn", "flash_attn_interface", "xformers", "sageattention", "kernels", "torch_npu")
_DEVICES = {"gpu": "a GPU", "cuda": "a CUDA or ROCm device", "npu": "an Ascend NPU", "xla": "an XLA device"}


def support_with(**conventions: Any) -> Support:
    return replace(BASIC_SUPPORT, dropout=True, conventions=Conventions(**conventions))


@dataclass(frozen=True)
class Kernel:
    """What is documented about the kernel behind an entry, which a registry itself does not say."""

    what: str  # This names it in descriptions. If it is empty, the name of the function is shown.
    support: Support = support_with()  # noqa: RUF009
    device: str | None = None  # This is a type of device, or "gpu" for any but the CPU.
    sdpa: str | None = None  # The entry calls torch's SDPA like the built-in backend of this name.
    label: str | None = None  # This is recorded as the kernel that ran, since the entry has no other.
    is_flash_attn: bool = False  # The entry calls the flash-attn package, which tells which kernels it has.
    may_reach_torch: bool = False  # The entry's package calls torch's fused kernels for some calls.
    why_uncheckable: str | None = None  # This says why the kernel's results cannot be checked.


FLASH = Kernel("FlashAttention", replace(support_with(causal="bottom_right"), dtypes=("fp16", "bf16")), "gpu")


@dataclass(frozen=True)
class Registry:
    library: str
    kernels: dict[str, Kernel]  # The first pattern that matches an entry's whole name describes it.
    installed_support: Callable[[Support, ModuleType, str], Support]  # Adapts Support to the installed library.

    def names(self) -> list[str]:
        """Returns the names of the library's backends. If the library is missing, returns one placeholder name."""
        adapter = _load_adapter(self.library)
        if isinstance(adapter, str):
            return [f"{self.library}-NAME"]
        for module in plugins():
            before = process_state.read()
            try:
                importlib.import_module(module)
            except (Exception, SystemExit) as error:
                raise UsageError(f"cannot import {module}, which {PLUGINS} names: {one_line(error)}") from None
            if changes := process_state.changes_since(before):
                raise UsageError(f"importing {module} {' and '.join(changes)}, which would affect every check")
        return [f"{self.library}-{entry}" for entry in adapter.entries()]

    def backend(self, name: str) -> Backend:
        library, adapter = self.library, _load_adapter(self.library)
        if isinstance(adapter, str):
            description = f"each entry of the registry of {library}"
            return LibraryBackend(name, description, function_of(library), why_unusable=lambda device: adapter)
        if name not in self.names():
            hint = f"for an entry of your own, name the module that registers it in {PLUGINS}"
            raise UsageError(unknown("backend", name, self.names(), f"; {hint}"))
        return _Entry(self, adapter, name.removeprefix(f"{library}-"))


def documented_kernel(library: str, entry: str) -> Kernel:
    registry: Registry = importlib.import_module(f"{__package__}.{library}").REGISTRY
    return next(kernel for pattern, kernel in registry.kernels.items() if re.fullmatch(pattern, entry))


def function_of(library: str) -> str:
    """Returns the adapter as `module:function`. Its keyword `entry` is a name in the registry."""
    return f"{__package__}.{library}.{library}_attention:attention"


def plugins() -> list[str]:
    return os.environ.get(PLUGINS, "").replace(",", " ").split()


@functools.cache
def _load_adapter(library: str) -> ModuleType | str:
    """Returns the library's adapter, or why there is none."""
    if not importlib.util.find_spec(library):
        return f"needs {library}: pip install 'sdpa-harness[models]'"
    try:
        return importlib.import_module(f"{__package__}.{library}.{library}_attention")
    except Exception as error:
        return f"{library} cannot be imported ({one_line(error)}): pip install --upgrade 'sdpa-harness[models]'"


class _Entry(LibraryBackend):
    def __init__(self, registry: Registry, adapter: ModuleType, entry: str) -> None:
        library, function = registry.library, adapter.entries()[entry]
        kernel = documented_kernel(library, entry)
        what = kernel.what or f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"
        super().__init__(
            f"{library}-{entry}",
            f"{what}, through {library}",
            function_of(library),
            registry.installed_support(kernel.support, adapter, entry),
            packages=(library, *_KERNEL_PACKAGES) if kernel.device else (library,),
            why_unusable=functools.cache(self._why_unusable),
            chooses_a_kernel=kernel.sdpa == "default",
        )
        self._adapter, self._entry, self._kernel = adapter, entry, kernel

    def _why_unusable(self, device: torch.device) -> str | None:
        needed, missing_device = self._kernel.device, None
        if torch_backend := self._torch_backend(device):
            missing_device = torch_backend.why_unavailable(device)
        elif needed and needed != device.type and (needed != "gpu" or device.type == "cpu"):
            missing_device = f"needs {_DEVICES[needed]}, and the device is {device}"
        from_library = self._adapter.why_unusable(self._entry, device) or ""
        if missing_device and "device" in from_library:  # Do not report the missing device twice.
            from_library = ""
        return "; ".join(filter(None, (self._kernel.why_uncheckable, missing_device, from_library))) or None

    def _torch_backend(self, device: torch.device) -> torch_kernels.TorchBackend | None:
        name = self._kernel.sdpa
        if name == "flash" and device.type == "cpu":  # SDPBackend.FLASH_ATTENTION also selects the CPU kernel.
            name = "cpu"
        return torch_kernels.BY_NAME[name] if name else None

    def is_unfused(self, case: Case, device: torch.device) -> bool:
        if torch_backend := self._torch_backend(device):
            return torch_backend.is_unfused(case, device)
        return self.support.conventions.unfused or self._kernel.label == "flex-eager"

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        adapted = super().attention(result, problem)

        def call(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
            device = tensors[0].device
            torch_backend = self._torch_backend(device)
            if self._kernel.is_flash_attn and device.type != "npu":  # On an NPU, transformers uses its own kernels.
                result.kernel = flash_attention.kernel_name(device)
            elif self._kernel.label:
                result.kernel = self._kernel.label
            with contextlib.ExitStack() as stack:
                if torch_backend and torch_backend.heading:
                    stack.enter_context(torch_kernels.declining_with_reason(torch_backend.heading))
                # Other entries may compile, which a dispatch mode would prevent.
                if (torch_backend or self._kernel.may_reach_torch) and result.records_kernel:
                    stack.enter_context(torch_kernels.KernelWatch(result))
                return adapted(*tensors, **options, entry=self._entry)

        return call

    def backward(self, out: torch.Tensor, inputs: Inputs, *, retain_graph: bool = False) -> dict[str, Any]:
        with declining(), refusals.declining(*(() if self._kernel.sdpa else refusals.BEHIND_REGISTRIES)):
            return super().backward(out, inputs, retain_graph=retain_graph)
