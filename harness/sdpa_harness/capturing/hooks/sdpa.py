"""Hooks `scaled_dot_product_attention`, and MATH where a compiler decomposes it, to record a program's calls.

With `capture --backend`, SDPA calls go to that backend, and torch chooses the kernel for those it does not support.
"""

import contextlib
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sdpa_cases import CaseError
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.backends.loading import BUILT_IN, load_backend
from sdpa_harness.backends.torch_kernels import TorchBackend, chosen_kernel
from sdpa_harness.capturing import dispatch, hooks
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import Call, intercepting, is_replaced_on
from sdpa_harness.capturing.live_check import hook_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import REGISTERED, UNREPEATABLE, ObservedCall, RecordedCall
from sdpa_harness.capturing.signals import suppressing_ours
from sdpa_harness.errors import UsageError
from sdpa_harness.guards.built_in import options_by_name
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.targets import Target

Run = Callable[..., Tensor]  # This makes the program's call. It is `Call.run`, as `hooks.harmless` passes it.


def install(stack: ExitStack) -> None:
    stack.enter_context(intercepting(_on_call))
    hooks.when_imported(stack, "torch._dynamo", _hook_traced_math)
    hooks.when_imported(stack, "torch.nested._internal.ops", _hook_jagged)


def _on_call(call: Call) -> Tensor:
    hooks.thread.reached_torch = True
    forced = next((recorder.backend for recorder in reversed(hooks.recorders) if recorder.backend), None)
    # torch's kernels are forced by switches, which no other thread's call must see.
    uses_switches = forced and isinstance(BUILT_IN.get(forced), TorchBackend)
    with hooks.shared_state.held() if uses_switches else contextlib.nullcontext():
        if hooks.thread.is_unrecorded:
            return call.run()
        out: Tensor = hooks.harmless("default", functools.partial(_on_sdpa, forced), Call.run, call)
        return out


def _on_sdpa(forced: str | None, run: Run, call: Call) -> Tensor:
    is_replaced = is_replaced_on(call.q.device)
    if compiler.is_tracing():
        if is_replaced:
            compiler.count_once(REGISTERED, "it is compiled with a library's kernel")
        return _trace_on_backend(run, call, forced) if forced else run(call)
    if subclasses := [type(each).__name__ for each in call.tensors.values() if not hooks.is_plain(each)]:
        # A subclass such as DTensor may hand plain tensors to a fused kernel, whose hook reports them.
        before = hooks.thread.reported_calls
        out = run(call)
        if hooks.thread.reported_calls == before:
            hooks.skip("math", f"it is made on the tensor subclass {subclasses[0]}")
        return out
    if call.q.is_nested or hooks.is_under_torch_func(*call.tensors.values()):
        with hooks.unrecorded():
            return _record_as_one_batch(call, run(call))
    # A library's kernel for the whole operator ignores the switches that force one of torch's.
    if forced and not (is_replaced and isinstance(BUILT_IN.get(forced), TorchBackend)):
        with contextlib.suppress(Declined):
            return _run_on_backend(run, call, forced)
    if is_replaced:  # Nothing is known of its arithmetic.
        observed = ObservedCall(call, REGISTERED, hooks.matmul_conventions(call.q, unfused=True), rerun=Call.run)
        return hooks.record_and_run(observed, hooks.unrecorded()(run), fused=None)
    observed = _on_torchs_choice(call)
    return hooks.record_and_run(observed, hooks.unrecorded()(run), fused=observed.kernel != "math")


def _on_torchs_choice(call: Call) -> ObservedCall:
    def kernel_for(call: Call) -> str:
        with suppressing_ours(RuntimeError):  # The call itself will raise the same error.
            return chosen_kernel(call.q, call.k, call.v, **call.options) or "default"
        return "default"

    def rerun(other: Call) -> Tensor:
        if kernel_for(other) != kernel:  # Tensors that need no gradient, for one, may suit another kernel.
            raise CaseError(UNREPEATABLE)
        return other.run()

    if (kernel := kernel_for(call)) == "math":
        return ObservedCall(call, kernel, hooks.matmul_conventions(call.q), reports_dropout=True)
    conventions = hooks.matmul_conventions(call.q) if kernel == "default" else Conventions()
    return ObservedCall(call, kernel, conventions, rerun=rerun)


def load_sdpa_backend(name: str) -> SdpaBackend:
    if not isinstance(backend := load_backend(Target(name)), SdpaBackend):
        raise UsageError(f"{name} takes packed requests, so it cannot stand in for SDPA")
    return backend


def _run_on_backend(run: Run, call: Call, name: str) -> Tensor:
    """Records an eager call and makes it on the backend. Raises Declined if the backend does not support it."""
    with hooks.hidden_from_program():
        backend = load_sdpa_backend(name)
        try:
            case = describe(call).case
        except CaseError:
            raise Declined from None
        problem, conventions = case.problem, backend.support.conventions
        aligns_differently = problem.causal and problem.q_len != problem.kv_len and conventions.causal != "top_left"
        if aligns_differently or backend.why_unavailable(call.q.device) or backend.support.first_unsupported_in(case):
            raise Declined

    attention = hooks.unrecorded()(backend.attention(CallResult(records_kernel=False), problem))
    if is_math := backend.forced_kernel == "math":
        observed = ObservedCall(call, name, hooks.matmul_conventions(call.q), reports_dropout=True)
    else:
        observed = ObservedCall(call, name, conventions, rerun=lambda other: other.run(attention))
    return hooks.record_and_run(observed, lambda call: run(call, attention), fused=not is_math)


def _trace_on_backend(run: Run, call: Call, name: str) -> Tensor:
    """Puts a call of the backend into the graph that is being traced. The compiler knows only torch's own kernels."""
    if not compiler.IS_SUPPORTED or torch.compiler.is_exporting():
        return run(call)
    if not isinstance(backend := BUILT_IN.get(name), TorchBackend):
        return compiler.add_eager_attention(call)
    with contextlib.suppress(Declined), backend.forcing():
        return call.run()
    return run(call)


def _hook_jagged(stack: ExitStack, module: Any) -> None:
    """Nested tensors of the jagged layout choose their kernel in Python."""
    original = module.jagged_scaled_dot_product_attention

    def on_call(run: Run, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if hooks.thread.is_unrecorded or compiler.is_tracing():
            return run(query, key, value, *args, **kwargs)
        call = Call.of(query, key, value, **options_by_name(args, kwargs))
        with hooks.unrecorded():
            return _record_as_one_batch(call, call.run(run))

    attention = functools.partial(hooks.harmless, "default", on_call, original)
    dispatch.patch(stack, module, "jagged_scaled_dot_product_attention", attention)


def _record_as_one_batch(call: Call, out: Tensor) -> Tensor:
    """Records a call on nested tensors, or one under torch.func, as a call on plain tensors. Returns `out`."""
    with torch._C._DisableFuncTorch(), torch.no_grad():
        if call.q.is_nested:  # The padding queries see no key, so their output is zero too.
            (q, q_lens), (k, kv_lens), (v, _), (plain_out, _) = map(_pad_with_zeros, (call.q, call.k, call.v, out))
            call = call.with_tensors(q=q, k=k, v=v).with_padding_mask(q_lens, kv_lens)
        else:
            call, plain_out = _with_vmap_dims(call, out)
    hooks.record(ObservedCall(call, "default", hooks.matmul_conventions(call.q)), plain_out)
    return out


def _pad_with_zeros(nested: Tensor) -> tuple[Tensor, list[int]]:
    items = [item.detach().movedim(-2, 0) for item in nested.unbind()]
    return pad_sequence(items, batch_first=True).movedim(1, -2), [len(item) for item in items]


def _with_vmap_dims(call: Call, out: Tensor) -> tuple[Call, Tensor]:
    """Gives all tensors a leading dim for each level of vmap, of size 1 where a tensor is not mapped."""
    unwrapped = {name: _unwrap(tensor) for name, tensor in {**call.tensors, "out": out}.items()}
    levels, plain = sorted({level for _, own in unwrapped.values() for level in own}), {}
    for name, (tensor, own) in unwrapped.items():
        leading = tuple(slice(None) if level in own else None for level in levels)
        missing = (None,) * (out.dim() + len(own) - tensor.dim()) if levels else ()
        plain[name] = tensor[leading + missing].detach()
    out = plain.pop("out")
    return call.with_tensors(**plain), out


def _unwrap(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Returns the plain tensor inside torch.func's wrappers, and the levels of vmap that its leading dims belong to."""
    if not hooks.is_under_torch_func(tensor):
        return tensor, []
    functorch = torch._C._functorch
    inner, levels = _unwrap(functorch.get_unwrapped(tensor))
    if not functorch.is_batchedtensor(tensor):
        return inner, levels
    moved = inner.movedim(len(levels) + functorch.maybe_get_bdim(tensor), len(levels))
    return moved, [*levels, functorch.maybe_get_level(tensor)]


def _hook_traced_math(stack: ExitStack, _dynamo: Any) -> None:
    op, key = torch.ops.aten._scaled_dot_product_attention_math.default, torch.DispatchKey.CompositeImplicitAutograd
    math = dispatch.kernel_at(op, dispatch.COMPOSITE)
    op.py_impl(key)(functools.partial(hooks.harmless, "compiled", _on_traced_math, math))  # Only tracers use these.
    stack.callback(dispatch.forget_dispatch, op)
    stack.callback(op.py_kernels.pop, key)


def _on_traced_math(math: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (module_path := compiler.traced_module_path("compiled")) is None:
        return math(q, k, v, *args, **kwargs)
    options = dict(zip(("attn_mask", "dropout_p", "is_causal", "dropout_mask"), args, strict=False))
    call = Call.of(q, k, v, **options, **kwargs)
    has_subclass = any(type(each).__name__ != "FunctionalTensor" for each in call.tensors.values())
    if "dropout_mask" in call.options or has_subclass:
        compiler.count_once("compiled", "it is compiled on a tensor subclass, or with a given dropout mask")
        return math(q, k, v, *args, **kwargs)

    def record(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *results: Tensor) -> list[RecordedCall]:
        call, conventions = Call(q, k, v, options), hooks.matmul_conventions(q, unrounded_inputs=True)
        observed = ObservedCall(call, "compiled", conventions, reports_dropout=True, module_path=module_path)
        recorded = hooks.record(observed, *results)
        hooks.notify(recorded, RecordedCall.end_check_unless_trusted)
        return recorded

    is_judged = any(recorder.check for recorder in hooks.recorders)
    call = with_own_gradients(call)
    out, weights = math(call.q, call.k, call.v, **call.options)
    kept = weights != 0 if is_judged and "dropout_p" in call.options else None
    handle = compiler.add_callback(record, call.q, call.k, call.v, call.options, out, kept, upcast=True)
    on_grad_out = functools.partial(compiler.notify_at_run_time, handle, RecordedCall.start_backward)
    on_gradient = functools.partial(compiler.notify_at_run_time, handle, RecordedCall.gradient)
    hook_gradients(call, out, on_grad_out, on_gradient if is_judged else None)
    return out, weights
