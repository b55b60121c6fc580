"""Puts hooks into torch's dispatcher, above the kernels that would run without them.

Such a kernel may be a library's, as with an accelerator's plugin. The library may register it before or after a hook,
and may remove it again. So a hook steps aside while a library registers, and then takes its place again.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch

from sdpa_harness.capturing.signals import raise_if_programs
from sdpa_harness.capturing.startup.sitecustomize import ImportHook

Kernel = Callable[..., Any]

COMPOSITE = "CompositeImplicitAutograd"
ABOVE_DEVICES = "BackendSelect"  # A call passes this key last before its device's kernel, in inference mode too.
AUTOGRAD_KEYS = tuple(f"Autograd{device}" for device in ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1"))
_CAN_GET_KERNELS = hasattr(torch.library, "get_kernel")  # It came with torch 2.9.

_hooks: dict[tuple[Any, Sequence[str]], "OperatorHook"] = {}
_watchers = ExitStack()  # These are in place while there is any hook.
# Another thread may have looked a kernel up, and be waiting for the GIL. It would crash if that kernel were freed.
_recent_kernels = deque[object](maxlen=1000)


def lock_for_forks() -> "threading.RLock":
    """Returns a lock that is free in a forked child, whichever thread has held it."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


_lock = lock_for_forks()


class OperatorHook:
    def __init__(self, op: Any, keys: Sequence[str], alias: str) -> None:
        self.op, self._keys, self._alias = op, keys, alias
        self.function: Kernel | None = None  # Without one, the hook passes each call on.
        self.registered: set[str] = set()  # torch or a library has a kernel of its own at each of these keys.
        self.has_missed = False  # Some kernel could not be hooked, such as a library's before torch 2.9.
        self.has_gaps = False  # No call at some key reaches the hook, so it cannot notice that a library has left.
        self._library: torch.library.Library | None = None
        self._table = ""

    def register(self) -> None:
        """A hook that cannot be registered says so, and leaves the operator as it is."""
        self.remove()
        try:
            self._library = self._new_library()
        except Exception as error:
            raise_if_programs(error)
            self.has_missed = True
        self._table = self._read_table()

    def _new_library(self) -> torch.library.Library:
        self.registered = {line.partition(":")[0] for line in self._read_table().splitlines()}
        # A library's kernel at an autocast key lies above the hook, and need not pass the call on.
        self.has_missed |= any(key.startswith("Autocast") and key.endswith("(inactive)") for key in self.registered)
        computed = torch._C._dispatch_dump_table(self.op.name()).splitlines()
        with_kernel = {line.partition(":")[0] for line in computed if ": fallthrough " not in line}
        kernels = {key: self._kernel_below(key, key in with_kernel) for key in self._keys}
        self.has_gaps = any(kernels[key] is None for key in kernels if key in AUTOGRAD_KEYS)
        library = torch.library.Library("aten", "IMPL")
        overriding = {"allow_override": True} if _CAN_GET_KERNELS else {}
        for key, below in kernels.items():
            if below:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # torch warns when a key has a kernel already.
                    kernel = _without_dynamo(functools.partial(self._call, key, below))
                    library.impl(self.op, kernel, key, with_keyset=True, **overriding)
                if _CAN_GET_KERNELS:
                    _recent_kernels.append(torch.library.get_kernel(self.op, key))
        return library

    def remove(self) -> None:
        self._library = None  # Its kernels go with it.
        forget_dispatch(self.op)

    def refresh(self) -> bool:
        """Registers the hook again if a library has added or removed a kernel. Returns whether it has done so."""
        if self._read_table() == self._table:
            return False
        with _lock:
            is_in_use = self in _hooks.values()
            if is_in_use and self._read_table() != self._table:  # Another thread may have done it by now.
                self.register()
        return is_in_use

    def _read_table(self) -> str:
        return str(torch._C._dispatch_dump(self.op.name()))

    def _kernel_below(self, key: str, has_kernel: bool) -> Kernel | None:
        """Returns what the key leads to without the hook, or None if the hook must leave the key alone."""
        if not has_kernel:
            return None if key.startswith("Autograd") else functools.partial(self._redispatch, key)
        has_librarys_kernel = key in (*AUTOGRAD_KEYS, ABOVE_DEVICES) and key in self.registered
        default = self._alias
        if self._alias == COMPOSITE and key in AUTOGRAD_KEYS and self.registered & device_keys(key):
            # A library's kernel for the device has taken the composite one's place, below autograd's fallback.
            has_librarys_kernel |= "Autograd[alias]" in self.registered
            default = "AutogradOther"
            if not has_librarys_kernel and key.removeprefix("Autograd") not in self.registered:
                return None  # torch leaves this key as it was for a kernel of all devices, and a hook would change it.
        if _CAN_GET_KERNELS:
            return torch.library.get_kernel(self.op, key).call_boxed
        if has_librarys_kernel:
            self.has_missed = True
            return None
        kernel = kernel_at(self.op, default)
        return lambda _keys, *args, **kwargs: kernel(*args, **kwargs)

    def _redispatch(self, key: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.op.redispatch(keys.remove(getattr(torch.DispatchKey, key)), *args, **kwargs)

    def _call(self, key: str, below: Kernel, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        for other in [each for each in list(_hooks.values()) if each.has_gaps and each is not self]:
            other.refresh()
        may_be_stale = self._alias == COMPOSITE or self.registered & {key, "Autograd[alias] (inactive)"}
        if may_be_stale and self.refresh():
            return self.op.redispatch(keys, *args, **kwargs)
        if function := self.function:
            return function(functools.partial(below, keys), *args, **kwargs)
        return below(keys, *args, **kwargs)


def device_keys(autograd_key: str) -> set[str]:
    """Returns the keys at which a kernel for this key's device may be registered."""
    return {autograd_key.removeprefix("Autograd"), "CompositeExplicitAutograd[alias]"}


def kernel_at(op: Any, key: str) -> Kernel:
    """Returns the kernel that is registered at exactly this key, or else the key's fallback."""
    return functools.partial(op._op_dk, getattr(torch.DispatchKey, key))


def forget_dispatch(op: Any) -> None:
    """A tracer remembers which kernel each key has led to."""
    getattr(op, "_dispatch_cache", {}).clear()


@contextlib.contextmanager
def hooking(
    op: Any, function: Kernel, keys: tuple[str, ...] = (ABOVE_DEVICES,), alias: str = "Autograd"
) -> Iterator[None]:
    """Calls `function(next_kernel, *arguments)` at these keys. At the autograd keys, torch's own kernel is `alias`."""
    with _lock:
        if not (hook := _hooks.get((op, keys))):
            hook = OperatorHook(op, keys, alias)
            hook.register()
            _hooks[op, keys] = hook
            if len(_hooks) == 1:
                _watch_libraries(_watchers)
        else:  # It has stayed since an earlier capture.
            hook.has_missed, has_missed = False, hook.has_missed
            if not hook.refresh() and has_missed:
                hook.register()
        hook.function = function
    try:
        yield
    finally:
        with _lock:
            hook.function = None
            if _CAN_GET_KERNELS or threading.active_count() == 1:  # Otherwise it stays; see `_recent_kernels`.
                _hooks.pop((op, keys)).remove()
            if not _hooks:
                _watchers.close()


def missed_operators() -> list[str]:
    return [hook.op.name() for hook in list(_hooks.values()) if hook.has_missed]


def hooks_of(op: Any) -> list[OperatorHook]:
    return [hook for hook in list(_hooks.values()) if hook.op is op]


def _watch_libraries(stack: ExitStack) -> None:
    patch(stack, torch.library.Library, "impl", _stepping_aside(torch.library.Library.impl))
    if _CAN_GET_KERNELS:
        patch(stack, torch.library, "get_kernel", _stepping_aside(torch.library.get_kernel))
    # A C++ library registers its kernels as it is loaded.
    patch(stack, ExtensionFileLoader, "create_module", _then_refreshing(ExtensionFileLoader.create_module))
    patch(stack, ctypes.CDLL, "__init__", _then_refreshing(ctypes.CDLL.__init__))
    when_imported(stack, "torch._dynamo", lambda _: _register_all())  # See `_without_dynamo`.


def _register_all() -> None:
    with _lock:
        for hook in _hooks.values():
            hook.register()


def _stepping_aside(function: Kernel) -> Kernel:
    """Takes an operator's hooks away while the function gets or registers one of its kernels."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals is globals():
            return function(*args, **kwargs)
        names = {str(each).replace("::", ".").removeprefix("aten.") for each in (*args[:2], *kwargs.values())}
        with _lock, ExitStack() as stack:
            for hook in _hooks.values():
                if (name := str(hook.op).removeprefix("aten.")) in names or name.removesuffix(".default") in names:
                    hook.remove()
                    stack.callback(hook.register)
            return function(*args, **kwargs)

    return wrapper


def _then_refreshing(load: Kernel) -> Kernel:
    @functools.wraps(load)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        for hook in list(_hooks.values()):
            hook.refresh()
        return loaded

    return wrapper


def _without_dynamo(function: Kernel) -> Kernel:
    """Keeps Dynamo from compiling the function. It is not imported for this, since it reads its settings on import."""
    has_dynamo = hasattr(sys.modules.get("torch._dynamo"), "disable")
    return torch.compiler.disable(function) if has_dynamo else function


def patch(stack: ExitStack, owner: Any, name: str, new: Any) -> None:
    original = getattr(owner, name)
    setattr(owner, name, new)

    @stack.callback
    def restore() -> None:
        if getattr(owner, name) == new:  # Otherwise the program has set its own since.
            setattr(owner, name, original)


def when_imported(stack: ExitStack, name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module, now or once the program has imported it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        hook = ImportHook(lambda imported: imported == name, then)
        sys.meta_path.insert(0, hook)
        stack.callback(sys.meta_path.remove, hook)
