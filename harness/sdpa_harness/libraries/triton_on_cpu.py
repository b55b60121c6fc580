"""Runs a user's Triton kernel, and the host code around it, unedited on a CPU.

The kernel goes to Triton's interpreter. The host code is told that it has an A100, or the GPU that Triton's variable
TRITON_OVERRIDE_ARCH names, and what it allocates on "cuda" lands on the CPU. torch itself gets the true answers.
"""

import functools
import importlib.abc
import importlib.machinery
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.utils._device

from sdpa_harness.libraries import triton_interpreter

_NEVER_MISLED = ("torch", "triton", "sdpa_harness", "sdpa_cases", __name__)
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_kernel_packages: set[str] = set()  # These have defined a Triton kernel, or imported one that did.


def has_kernels() -> bool:
    return bool(_kernel_packages)


@functools.cache
def enable_on_import() -> None:
    """Does nothing until Triton is imported, which most kernels never do."""
    if os.environ.get("TRITON_INTERPRET") == "0":  # Triton may have a compiler for CPUs.
        return
    if "triton" in sys.modules:
        _enable()
    else:
        sys.meta_path.insert(0, _AfterTritonImport())


class _AfterTritonImport(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname != "triton":
            return None
        found = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_enable(module: Any) -> None:
                execute(module)
                _enable()

            spec.loader.exec_module = execute_and_enable
        return spec  # type: ignore[no-any-return]


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _enable() -> None:
    if torch.torch_version.TorchVersion(sys.modules["triton"].__version__) < "3.3":
        return  # Its interpreter has other internals.
    triton_interpreter.enable()
    _answer_for_the_device()
    from triton.runtime.interpreter import InterpretedFunction

    define = InterpretedFunction.__init__

    def noting_its_package(self: Any, function: Any, **options: Any) -> None:
        define(self, function, **options)
        if (package := function.__module__.partition(".")[0]) not in _NEVER_MISLED:
            importers = {_package_of(frame) for frame, _ in traceback.walk_stack(None)}
            _kernel_packages.update({package, *importers}.difference(_NEVER_MISLED))
            triton_interpreter.check_addresses(package)
            _take_the_cpu_for_cuda()

    InterpretedFunction.__init__ = noting_its_package


def _mislead(owner: object, name: str, answer: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real, updated=())
    def by_caller(*args: Any, **kwargs: Any) -> Any:
        return (real if _package_of(sys._getframe(1)) in _NEVER_MISLED else answer)(*args, **kwargs)

    setattr(owner, name, by_caller)


def _answer_for_the_device() -> None:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    arch = os.environ.get("TRITON_OVERRIDE_ARCH") or "sm80"
    if arch.startswith("gfx"):
        target, capability = GPUTarget("hip", arch, 64), (int(arch[3:-2]), int(arch[-2], 16))
    else:
        target = GPUTarget("cuda", int(arch.removeprefix("sm")), 32)
        capability = divmod(target.arch, 10)
    name, units, shared_memory = f"Triton's interpreter, as {arch}", 108, 166912
    properties = SimpleNamespace(
        **{"name": name, "major": capability[0], "minor": capability[1], "gcnArchName": arch},
        **{"multi_processor_count": units, "warp_size": target.warp_size, "total_memory": 80 * 2**30},
        **{"max_threads_per_multi_processor": 2048, "shared_memory_per_block_optin": shared_memory},
    )
    limits = {"multiprocessor_count": units, "max_shared_mem": shared_memory, "max_num_regs": 2**16}
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_active_torch_device=lambda: torch.device("cpu"),
            get_benchmarker=lambda: None,
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
            utils=SimpleNamespace(get_device_properties=lambda device: limits | {"warpSize": target.warp_size}),
        )
    )
    answers = {
        **{"get_device_capability": capability, "get_device_properties": properties, "get_device_name": name},
        **{"current_device": 0, "set_device": None, "synchronize": None},
    }
    for question, answer in answers.items():
        _mislead(torch.cuda, question, functools.partial(lambda answer, *args, **kwargs: answer, answer))
    select = torch.cuda.device.__init__
    _mislead(torch.cuda.device, "__init__", lambda context, device: select(context, -1))  # Index -1 does nothing.


def _on_the_cpu(given: Any) -> Any:
    return "cpu" if isinstance(given, str | torch.device) and str(given).startswith("cuda") else given


@functools.cache
def _take_the_cpu_for_cuda() -> None:
    def redirect(owner: object, name: str) -> None:
        real = getattr(owner, name)

        def redirected(*args: Any, **kwargs: Any) -> Any:
            return real(*map(_on_the_cpu, args), **{key: _on_the_cpu(each) for key, each in kwargs.items()})

        _mislead(owner, name, redirected)

    torch.utils._device._device_constructors()  # `with torch.device(...)` must remember the real functions.
    for name in (*_FACTORIES, *(f"{each}_like" for each in _FACTORIES), "arange", "tensor", "as_tensor"):
        redirect(torch, name)
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")  # TorchScript knows it by its id.
    redirect(torch.Tensor, "to")
    _mislead(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor)
    torch.Tensor.is_cuda = property(lambda tensor: _is_host_code(sys._getframe(1)))  # type: ignore[assignment]


def _is_host_code(frame: FrameType) -> bool:
    """Returns whether the code is in a kernel's package, or has imported from one, be it first or later."""
    if _package_of(frame) in _NEVER_MISLED:
        return False
    imported = [each for each in frame.f_globals.values() if isinstance(each, ModuleType | FunctionType | type)]
    modules = [each.__name__ if isinstance(each, ModuleType) else str(each.__module__) for each in imported]
    return any(name.partition(".")[0] in _kernel_packages for name in (_package_of(frame), *modules))
