"""Hooks each way in which a program reaches an attention kernel, and reports the calls to each active Recorder.

Each module here covers one way. Its `install` is undone when its ExitStack closes. This module has what they share:
reporting a call, hiding our work from the program, and the boundary that keeps our failures from it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends import Declined
from sdpa_harness.backends.environment import float32_matmul_format
from sdpa_harness.backends.torch_kernels import BY_NAME
from sdpa_harness.capturing import dispatch, saved_tensors
from sdpa_harness.capturing.dispatch import Kernel
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import hook_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import UNREPEATABLE, ObservedCall, RecordedCall, Recorder
from sdpa_harness.capturing.shared_state import SharedState
from sdpa_harness.capturing.signals import raise_if_programs, suppressing_ours
from sdpa_harness.devices import is_out_of_memory
from sdpa_harness.errors import WrongCall, one_line
from sdpa_harness.oracle.conventions import FORMATS, Conventions
from sdpa_harness.oracle.fingerprints import digest_of


class _ThreadState(threading.local):
    is_unrecorded = False
    reported_calls = 0
    reached_torch = False  # SDPA or flex_attention was called or traced since a hook in `registries` reset this.
    in_backward: Sequence[RecordedCall] = ()  # The next fused backward is that of this eager call.
    dropout_masks: list[Tensor] | None = None  # While this is a list, `dropout` adds each mask that is drawn.


thread = _ThreadState()
recorders: list[Recorder] = []  # There are several if a captured program has a `capture` block of its own.
unwatched: list[str] = []  # These ways to a kernel could not be hooked.
shared_state = SharedState()


def harmless(kernel: str, hook: Kernel, programs_call: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `hook(programs_call, *arguments)`. Every hook on attention is entered here.

    Only a wrong call and the program's own errors get past this. After any other error, the call is counted as
    not judged, and is made if the hook has not made it yet.
    """
    results: list[Any] = []
    has_raised, reported_calls = False, thread.reported_calls

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_raised
        try:
            results.append(programs_call(*args, **kwargs))
        except Exception as error:
            has_raised = not isinstance(error, Declined)
            raise
        return results[-1]

    try:
        return hook(run, *args, **kwargs)
    except Exception as error:
        if has_raised or isinstance(error, WrongCall):
            raise
        raise_if_programs(error)
        if thread.reported_calls == reported_calls:
            skip(kernel, _reason(error))
    with unrecorded():
        return results[-1] if results else programs_call(*args, **kwargs)


def notify(recorded: Sequence[RecordedCall], method: Callable[..., None], *arguments: object) -> None:
    """Takes a step with a call that has been counted. If that fails, the call is not judged."""
    for each in recorded:
        if each.recorder not in recorders:  # A backward may come after its capture has ended.
            continue
        try:
            with hidden_from_program():
                method(each, *arguments)
        except WrongCall:
            raise
        except Exception as error:
            raise_if_programs(error)
            each.give_up(_reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, CaseError):
        return str(error)
    return "the harness ran out of memory" if is_out_of_memory(error) else f"the harness raised {one_line(error)[:120]}"


def try_to_watch(way: str, install: Callable[..., None], *arguments: object) -> None:
    """A release of torch or of a library may lack what a hook needs. The capture then says what it has not watched."""
    try:
        install(*arguments)
    except Exception as error:
        raise_if_programs(error)
        unwatched.append(f"{way} ({one_line(error)[:120]})")
        report_unwatched()


def report_unwatched() -> None:
    for recorder in list(recorders):
        for way in unwatched:
            recorder.writer.add_unwatched(way)


def when_imported(stack: ExitStack, name: str, then: Callable[[ExitStack, Any], None]) -> None:
    dispatch.when_imported(stack, name, functools.partial(try_to_watch, f"calls through {name}", then, stack))


def before_kernel(
    stack: ExitStack, op: Any, kernel: str, hook: Kernel, keys: tuple[str, ...] = (dispatch.ABOVE_DEVICES,)
) -> None:
    """Calls `hook(next_kernel, *arguments)` just above the device's kernel, for eager, compiled and exported code."""

    def on_call(next_kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_unrecorded or args[0].is_meta:
            return next_kernel(*args, **kwargs)
        return harmless(kernel, hook, next_kernel, *args, **kwargs)

    stack.enter_context(dispatch.hooking(op, on_call, keys))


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


@contextlib.contextmanager
def with_dispatch_keys(*names: str) -> Iterator[None]:
    """Turns on again what has been turned off further up the stack."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, name), False))
        yield


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def is_under_torch_func(*tensors: Tensor) -> bool:
    return any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))


def matmul_conventions(q: Tensor, **others: Any) -> Conventions:
    """Returns how to judge a kernel that uses torch's float32 matmuls, which a program may have set to TF32."""
    # MATH upcasts, so the setting affects half inputs too, if it is coarser than their dtype.
    setting = float32_matmul_format(q.device) if q.is_floating_point() and q.dtype != torch.float64 else None
    is_coarser = setting and FORMATS[setting].unit > torch.finfo(q.dtype).eps / 2
    return Conventions(precision=setting if is_coarser else None, **others)


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {parameter.name: arg for parameter, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def _count(kernel: str, module_path: str | None) -> list[RecordedCall]:
    thread.reported_calls += 1
    return [recorder.count(kernel, module_path) for recorder in list(recorders)]


def skip(kernel: str, reason: str, module_path: str | None = None) -> None:
    """Counts a call that cannot be recorded."""
    for each in _count(kernel, module_path):
        each.give_up(reason)


def record(observed: ObservedCall, out: Tensor | None = None, kept: Tensor | None = None) -> list[RecordedCall]:
    """Returns the call as each recorder has it. Pass `out` if the kernel has run already."""
    recorded = _count(observed.kernel, observed.module_path)
    notify(recorded, RecordedCall.start, observed, True)
    if out is not None:
        notify(recorded, RecordedCall.forward, out, kept)
    return recorded


def _may_be_repeated(observed: ObservedCall) -> bool:
    return bool(observed.rerun) and "dropout_p" in observed.call.options and any(each.check for each in recorders)


def own_random_stream(observed: ObservedCall) -> contextlib.AbstractContextManager[None]:
    """A call with dropout may be repeated from the same random state. No other thread must draw in the meantime."""
    return shared_state.held() if _may_be_repeated(observed) else contextlib.nullcontext()


def record_and_run(observed: ObservedCall, run: Callable[[Call], Tensor], *, fused: bool | None) -> Tensor:
    """Records and runs an eager call, and hooks its backward. If `run` raises Declined, the call is not counted.

    `fused` is None for a kernel that may be either.
    """
    intrusions, may_be_repeated = shared_state.intrusions, _may_be_repeated(observed)
    with own_random_stream(observed):
        recorded = _count(observed.kernel, observed.module_path)
        notify(recorded, RecordedCall.start, observed, bool(observed.call.needs_grad))
        judged = [each for each in recorded if each.check]
        with_backward = judged if fused is not None or not _repeats_a_tensor(observed.call, judged) else []
        call = with_own_gradients(observed.call, fused=fused is not False) if with_backward else observed.call
        masks: list[Tensor] = []
        thread.dropout_masks = masks if judged and observed.reports_dropout else None
        may_wait = shared_state.in_programs_kernel() if may_be_repeated else contextlib.nullcontext()
        try:
            with may_wait, _comparing_saved_tensors(with_backward, call, observed.call):
                out = run(call)
        except Declined:
            notify(recorded, RecordedCall.cancel)
            raise
        finally:
            thread.dropout_masks = None
            notify(judged, RecordedCall.check_device)
        if may_be_repeated and shared_state.intrusions != intrusions:
            notify(judged, RecordedCall.give_up, UNREPEATABLE)
        notify(judged, RecordedCall.forward, out, masks[0] if len(masks) == 1 else None, True)
    if any(each.described for each in recorded) and isinstance(out, Tensor):
        if not with_backward:
            notify(judged, RecordedCall.end_check)
        on_grad_out = functools.partial(_start_backward, recorded, bool(fused) and observed.kernel in BY_NAME)
        on_gradient = functools.partial(notify, with_backward, RecordedCall.gradient)
        hook_gradients(call, out, on_grad_out, on_gradient if with_backward else None)
    return out


def _start_backward(recorded: list[RecordedCall], is_torchs: bool, needs_grad: Sequence[str], grad_out: Tensor) -> None:
    """Only where torch has chosen a fused kernel itself must that kernel's backward get the call's own tensors."""
    thread.in_backward = [each for each in recorded if each.check and is_torchs]
    notify(recorded, RecordedCall.start_backward, needs_grad, grad_out)


def _repeats_a_tensor(call: Call, judged: list[RecordedCall]) -> bool:
    """To tell such a tensor's gradients apart would change the order of their sum, unless that order is known."""
    repeats = len({id(call.tensors[name]) for name in call.needs_grad}) < len(call.needs_grad)
    for each in judged if repeats else []:
        each.recorder.writer.add_unwatched("backwards of a library's kernel that gets one tensor twice")
    return repeats


def _comparing_saved_tensors(
    judged: list[RecordedCall], aliased: Call, original: Call
) -> contextlib.AbstractContextManager[None]:
    def trust(is_trusted: bool) -> None:
        for each in judged:
            each.trusts_saved_tensors = is_trusted

    if not judged or not (programs_hooks := saved_tensors.visible_hooks()):
        return contextlib.nullcontext()
    trust(True)
    originals = {id(alias): original.tensors[name] for name, alias in aliased.tensors.items()}
    return saved_tensors.comparing(programs_hooks, originals, _checksum, functools.partial(trust, False))


def _checksum(tensor: Tensor) -> Hashable:
    with suppressing_ours(), hidden_from_program():
        return digest_of(tensor)
    return object()  # This equals no other, so the backward is not judged.
