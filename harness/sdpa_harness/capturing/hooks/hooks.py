"""Puts functions into torch's dispatcher and into other modules, for as long as an ExitStack lasts."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from sdpa_harness.capturing.hooks import audience
from sdpa_harness.capturing.intercept import disable_dynamo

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
        if audience.thread.is_deaf or not audience.is_plain(args[0]):
            return proceed(*args, **kwargs)
        return hook(proceed, *args, **kwargs)

    _library(stack, op).impl(op, disable_dynamo(kernel), "BackendSelect", with_keyset=True)


def before_autograd(stack: ExitStack, op: Any, hook: Hook, keys: Iterable[str]) -> None:
    """Hooks the place where torch.compile's tracer passes too."""
    proceed = functools.partial(op._op_dk, _Key.Autograd)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs) if audience.thread.is_deaf else hook(proceed, *args, **kwargs)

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
