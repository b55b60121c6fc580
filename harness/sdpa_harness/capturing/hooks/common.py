"""Passes what a listener hears on to each recorder, and hides the recorders' own work from the program.

Puts functions into torch's dispatcher and into other modules, for as long as an ExitStack lasts.
"""

import contextlib
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.backends.environment import float32_matmul_format
from sdpa_harness.capturing.intercept import Call, disable_dynamo
from sdpa_harness.capturing.live_check import follow_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import Examination, Recorder, Sighting
from sdpa_harness.oracle.precision import FORMATS

recorders: list[Recorder] = []  # There are several if a captured program has a `capture` block of its own.


class _Thread(threading.local):
    is_deaf = False
    heard = 0
    met_torch = False  # SDPA or flex_attention was called or traced since a registry's entry began.


thread = _Thread()


class NotTaken(Exception):
    """Raised in place of an output, where the call turns out to be another listener's or another kernel's."""


@contextlib.contextmanager
def deaf() -> Iterator[None]:
    """Keeps the kernels behind a call that has been heard from being counted again."""
    before, thread.is_deaf = thread.is_deaf, True
    try:
        yield
    finally:
        thread.is_deaf = before


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also hides the work from the program's modes and transforms. Selective checkpointing counts operators."""
    with deaf(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def with_transforms() -> Iterator[None]:
    """Allows vmap and function modes again, within `quietly`."""
    keys = torch._C.DispatchKey
    with (
        torch._C._EnableTorchFunction(),
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerFrontMode, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerBackMode, False),
    ):
        yield


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def matmul_precision(q: Tensor) -> str | None:
    """Returns the format that the program allows for float32 products, if it is coarser than Q's dtype.

    MATH upcasts, so half inputs are affected too.
    """
    setting = float32_matmul_format(q.device) if q.is_floating_point() and q.dtype != torch.float64 else None
    return setting if setting and FORMATS[setting].unit > torch.finfo(q.dtype).eps / 2 else None


class Followers:
    """The examinations of one call. There is none if the call was only counted."""

    def __init__(self, examinations: list[Examination]) -> None:
        self.examinations = examinations

    @property
    def judge(self) -> bool:
        return any(each.judge for each in self.examinations)

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        for each in self.examinations:
            with quietly():
                method(each, *arguments)

    def forward(self, out: Tensor, kept: Tensor | None = None) -> None:
        self._tell(Examination.forward, out, kept)

    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None:
        self._tell(Examination.start_backward, learned, grad_out)

    def gradient(self, name: str, found: Tensor) -> None:
        self._tell(Examination.gradient, name, found)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the kernel's forward."""
        try:
            yield
        except NotTaken:
            self._tell(Examination.withdraw)
            raise
        finally:
            self._tell(Examination.report_a_device_fault)


def see(sighting: Sighting) -> Followers:
    thread.heard += 1
    with quietly():
        return Followers([examination for each in recorders if (examination := each.see(sighting))])


def count(kernel: str, why_not_recorded: str, path: str | None = None) -> None:
    thread.heard += 1
    for recorder in recorders:
        recorder.count(kernel, why_not_recorded, path)


def attend(sighting: Sighting, run: Callable[[Call], Tensor], *, fused: bool) -> Tensor:
    """Makes a call under eager autograd, and follows it through its backward."""
    followers = see(sighting)
    call = with_own_gradients(sighting.call, fused=fused) if followers.judge else sighting.call
    with followers.watching():
        out = run(call)
    followers.forward(out)
    if followers.examinations and isinstance(out, Tensor):
        follow_gradients(call, out, followers, of_inputs=followers.judge)
    return out


_Key = torch._C.DispatchKey
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)

# It gets the operator's next kernel, and then the operator's arguments.
Hook = Callable[..., Any]


def operator(name: str) -> Any:
    """Returns an operator such as bmm.out, or None if this release of torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def before_kernel(stack: ExitStack, op: Any, hook: Hook) -> None:
    """Hooks the last stop before any device's kernel, which eager, compiled and exported code all pass.

    No kernel is replaced, so the program and its libraries may still register their own.
    """

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(op.redispatch, keys & _BELOW_BACKEND_SELECT)
        if thread.is_deaf or not is_plain(args[0]):
            return proceed(*args, **kwargs)
        return hook(proceed, *args, **kwargs)

    _library(stack, op).impl(op, disable_dynamo(kernel), "BackendSelect", with_keyset=True)


def before_autograd(stack: ExitStack, op: Any, hook: Hook, keys: Iterable[str]) -> None:
    """Hooks the place where torch.compile's tracer passes too."""
    proceed = functools.partial(op._op_dk, _Key.Autograd)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs) if thread.is_deaf else hook(proceed, *args, **kwargs)

    library = _library(stack, op)
    for key in keys:
        library.impl(op, disable_dynamo(kernel), key)


def _library(stack: ExitStack, op: Any) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    forget_dispatch(stack, op)
    stack.callback(library._destroy)
    return library


def forget_dispatch(stack: ExitStack, op: Any) -> None:
    """The tracer's dispatcher remembers which kernel each key led to."""
    op._dispatch_cache.clear()
    stack.callback(op._dispatch_cache.clear)


def replace(stack: ExitStack, owner: Any, name: str, new: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, new)


def when_imported(stack: ExitStack, name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module, now or once the program has imported it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        finder = _Finder(name, then)
        sys.meta_path.insert(0, finder)
        stack.callback(sys.meta_path.remove, finder)


class _Finder:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        loader: Any = spec and spec.loader
        if loader:
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[object], None], module: object) -> None:
        execute(module)
        self._then(module)
