"""Hooks each way in which a program reaches an attention kernel, and reports the calls to each active Recorder.

`sdpa`, `multi_head`, `flex` and `registries` each cover one way. Their `install` is undone when its ExitStack closes.
This module has what they share: reporting a call, hiding our work from the program, and putting a hook in place.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.backends import Declined
from sdpa_harness.backends.environment import float32_matmul_format
from sdpa_harness.capturing.intercept import Call, disable_dynamo
from sdpa_harness.capturing.live_check import hook_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import ObservedCall, RecordedCall, Recorder
from sdpa_harness.capturing.startup.sitecustomize import ImportHook
from sdpa_harness.oracle.conventions import FORMATS, Conventions

_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class _ThreadState(threading.local):
    is_unrecorded = False
    reported_calls = 0
    reached_torch = False  # SDPA or flex_attention was called or traced since a hook in `registries` reset this.


thread = _ThreadState()
recorders: list[Recorder] = []  # There are several if a captured program has a `capture` block of its own.


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Turns this thread's hooks off, so that the kernels behind a reported call are not counted again."""
    before, thread.is_unrecorded = thread.is_unrecorded, True
    try:
        yield
    finally:
        thread.is_unrecorded = before


@contextlib.contextmanager
def hidden_from_program() -> Iterator[None]:
    """Turns off our hooks and the program's modes and transforms, or selective checkpointing would count our ops."""
    with unrecorded(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def matmul_conventions(q: Tensor, **others: Any) -> Conventions:
    """Returns how to judge a kernel that uses torch's float32 matmuls, which a program may have set to TF32."""
    # MATH upcasts, so the setting affects half inputs too, if it is coarser than their dtype.
    setting = float32_matmul_format(q.device) if q.is_floating_point() and q.dtype != torch.float64 else None
    is_coarser = setting and FORMATS[setting].unit > torch.finfo(q.dtype).eps / 2
    return Conventions(precision=setting if is_coarser else None, **others)


def skip(kernel: str, reason: str, module_path: str | None = None) -> None:
    """Counts a call that cannot be recorded."""
    thread.reported_calls += 1
    for recorder in recorders:
        recorder.skip(kernel, reason, module_path)


def record(observed: ObservedCall, out: Tensor | None = None, kept: Tensor | None = None) -> list[RecordedCall]:
    """Returns the call as each recorder has recorded it. Pass `out` if the kernel has run already."""
    thread.reported_calls += 1
    recorded = []
    with hidden_from_program():
        for recorder in recorders:
            if recorded_call := recorder.record(observed):
                recorded.append(recorded_call)
    if out is not None:
        notify(recorded, RecordedCall.forward, out, kept)
    return recorded


def notify(recorded: list[RecordedCall], method: Callable[..., None], *arguments: object) -> None:
    for each in recorded:
        with hidden_from_program():
            method(each, *arguments)


def record_and_run(observed: ObservedCall, run: Callable[[Call], Tensor], *, fused: bool) -> Tensor:
    """Records and runs an eager call, and hooks its backward. If `run` raises Declined, the call is not counted."""
    recorded = record(observed)
    is_judged = any(each.check for each in recorded)
    call = with_own_gradients(observed.call, fused=fused) if is_judged else observed.call
    try:
        out = run(call)
    except Declined:
        notify(recorded, RecordedCall.cancel)
        raise
    finally:
        notify(recorded, RecordedCall.check_device)
    notify(recorded, RecordedCall.forward, out)
    if recorded and isinstance(out, Tensor):
        on_grad_out = functools.partial(notify, recorded, RecordedCall.start_backward)
        on_gradient = functools.partial(notify, recorded, RecordedCall.gradient)
        hook_gradients(call, out, on_grad_out, on_gradient if any(each.check for each in recorded) else None)
    return out


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {parameter.name: arg for parameter, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def before_kernel(stack: ExitStack, op: Any, hook: Callable[..., Any]) -> None:
    """Calls `hook(next_kernel, *arguments)` just above the device's kernel, for eager, compiled and exported code.

    No kernel is replaced, so the program and its libraries may still register their own.
    """

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        next_kernel = functools.partial(op.redispatch, keys & _BELOW_BACKEND_SELECT)
        if thread.is_unrecorded or not is_plain(args[0]):
            return next_kernel(*args, **kwargs)
        return hook(next_kernel, *args, **kwargs)

    register_kernel(stack, op, kernel, "BackendSelect", with_keyset=True)


def register_kernel(stack: ExitStack, op: Any, kernel: Callable[..., Any], key: str, **options: bool) -> None:
    library = torch.library.Library("aten", "IMPL")
    clear_dispatch_cache(stack, op)
    stack.callback(library._destroy)
    library.impl(op, disable_dynamo(kernel), key, **options)


def clear_dispatch_cache(stack: ExitStack, op: Any) -> None:
    """Clears the op's cache now and on exit, since the Python dispatcher remembers which kernel each key led to."""
    op._dispatch_cache.clear()
    stack.callback(op._dispatch_cache.clear)


def patch(stack: ExitStack, owner: Any, name: str, new: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, new)


def when_imported(stack: ExitStack, name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module, now or once the program has imported it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        hook = ImportHook(lambda imported: imported == name, then)
        sys.meta_path.insert(0, hook)
        stack.callback(sys.meta_path.remove, hook)
