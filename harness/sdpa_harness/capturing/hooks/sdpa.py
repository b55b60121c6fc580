"""Hooks `scaled_dot_product_attention` and torch's kernels behind it, to record a program's calls.

Eager code calls SDPA itself. Compiled and exported code calls a fused kernel directly, or has MATH decomposed.
With `capture --backend`, SDPA calls go to that backend, and torch chooses the kernel for those it does not support.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from sdpa_cases import CaseError
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.backends.loading import BUILT_IN, load_backend
from sdpa_harness.backends.torch_kernels import TorchBackend, chosen_kernel
from sdpa_harness.capturing import hooks
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import SDPA, Call, intercepting
from sdpa_harness.capturing.live_check import hook_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import ObservedCall, RecordedCall
from sdpa_harness.errors import UsageError
from sdpa_harness.guards.built_in import options_by_name
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.targets import Target

_MATH = torch.ops.aten._scaled_dot_product_attention_math.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FUSED_KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_fused_attention_overrideable": "overrideable",
}
_TENSOR_PARAMETERS = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask", "attn_bias": "mask"}

# A fused backward gets its forward's output and log-sum-exp, and nothing else ties the two together. A compiler may
# copy either one, or reuse its memory, so a forward is found by either storage and confirmed by the log-sum-exp's bits.
_awaiting_backward = weakref.WeakKeyDictionary[Any, tuple[list[RecordedCall], Tensor | None]]()


def install(stack: ExitStack) -> None:
    hooks.clear_dispatch_cache(stack, SDPA)
    stack.enter_context(intercepting(_on_sdpa))
    _MATH.py_kernels[_COMPOSITE] = _on_traced_math  # Only tracers use the kernels of this table.
    hooks.clear_dispatch_cache(stack, _MATH)
    stack.callback(_MATH.py_kernels.pop, _COMPOSITE)
    hooks.when_imported(stack, "torch.nested._internal.ops", functools.partial(_hook_jagged, stack))
    for name, kernel in _FUSED_KERNELS.items():
        if hasattr(torch.ops.aten, f"{name}_backward"):  # Older releases of torch lack some kernels.
            forward, backward = (getattr(torch.ops.aten, each).default for each in (name, f"{name}_backward"))
            hooks.before_kernel(stack, forward, functools.partial(_on_fused_forward, kernel, forward))
            hooks.before_kernel(stack, backward, functools.partial(_on_fused_backward, backward))
    for kernel in ("flash", "efficient", "cudnn"):
        name = f"_{kernel}_attention_forward"
        if op := getattr(torch.ops.aten, name, None):
            hooks.before_kernel(stack, op.default, functools.partial(_on_packed_kernel, kernel, name))


def _on_sdpa(call: Call) -> Tensor:
    hooks.thread.reached_torch = True
    if hooks.thread.is_unrecorded:
        return call.run()
    forced = next((recorder.backend for recorder in reversed(hooks.recorders) if recorder.backend), None)
    if compiler.is_tracing():
        return _trace_on_backend(call, forced) if forced else call.run()
    if subclasses := [type(each).__name__ for each in call.tensors.values() if not hooks.is_plain(each)]:
        # A subclass such as DTensor may hand plain tensors to a fused kernel, whose hook reports them.
        before = hooks.thread.reported_calls
        out = call.run()
        if hooks.thread.reported_calls == before:
            hooks.skip("math", f"it is made on the tensor subclass {subclasses[0]}")
        return out
    if call.q.is_nested or any(map(_functorch.is_functorch_wrapped_tensor, call.tensors.values())):
        with hooks.unrecorded():
            return _record_as_one_batch(call, call.run())
    if forced:
        with contextlib.suppress(Declined):
            return _run_on_backend(call, forced)
    kernel = "default"
    with contextlib.suppress(RuntimeError):  # The call itself will raise the same error.
        kernel = chosen_kernel(call.q, call.k, call.v, **call.options) or "default"

    def rerun(other: Call) -> Tensor:
        flag = BUILT_IN[kernel].sdpa_flag  # torch might choose another kernel for tensors that need no gradient.
        with sdpa_kernel(getattr(SDPBackend, flag)) if flag else contextlib.nullcontext():
            return other.run()

    conventions = hooks.matmul_conventions(call.q) if kernel in ("math", "default") else Conventions()
    observed = ObservedCall(call, kernel, conventions, rerun=rerun)
    return hooks.record_and_run(observed, hooks.unrecorded()(Call.run), fused=kernel != "math")


def load_sdpa_backend(name: str) -> SdpaBackend:
    if not isinstance(backend := load_backend(Target(name)), SdpaBackend):
        raise UsageError(f"{name} takes packed requests, so it cannot stand in for SDPA")
    return backend


def _run_on_backend(call: Call, name: str) -> Tensor:
    """Records an eager call and makes it on the backend. Raises Declined if the backend does not support it."""
    with hooks.hidden_from_program():
        backend = load_sdpa_backend(name)
        try:
            problem = describe(call).case.problem
        except CaseError:
            raise Declined from None
        conventions = backend.support.conventions
        aligns_differently = problem.causal and problem.q_len != problem.kv_len and conventions.causal != "top_left"
        if aligns_differently or backend.why_unavailable(call.q.device) or backend.support.first_unsupported(problem):
            raise Declined

    @hooks.unrecorded()
    def run(call: Call) -> Tensor:
        return call.run(backend.attention(CallResult(records_kernel=False), problem))

    if is_math := backend.forced_kernel == "math":
        conventions = hooks.matmul_conventions(call.q)
    return hooks.record_and_run(ObservedCall(call, name, conventions, rerun=run), run, fused=not is_math)


def _trace_on_backend(call: Call, name: str) -> Tensor:
    """Puts a call of the backend into the graph that is being traced. The compiler knows only torch's own kernels."""
    if not compiler.IS_SUPPORTED or torch.compiler.is_exporting():
        return call.run()
    if not isinstance(backend := BUILT_IN.get(name), TorchBackend):
        return compiler.add_eager_attention(call)
    with contextlib.suppress(Declined), backend.forcing():
        return call.run()
    return call.run()


def _hook_jagged(stack: ExitStack, module: Any) -> None:
    """Nested tensors of the jagged layout choose their kernel in Python."""
    original = module.jagged_scaled_dot_product_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hooks.thread.is_unrecorded or compiler.is_tracing():
            return original(query, key, value, *args, **kwargs)
        call = Call.of(query, key, value, **options_by_name(args, kwargs))
        with hooks.unrecorded():
            return _record_as_one_batch(call, call.run(original))

    hooks.patch(stack, module, "jagged_scaled_dot_product_attention", attention)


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
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, []
    inner, levels = _unwrap(_functorch.get_unwrapped(tensor))
    if not _functorch.is_batchedtensor(tensor):
        return inner, levels
    moved = inner.movedim(len(levels) + _functorch.maybe_get_bdim(tensor), len(levels))
    return moved, [*levels, _functorch.maybe_get_level(tensor)]


def _on_traced_math(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    math = functools.partial(_MATH._op_dk, _COMPOSITE)
    if (module_path := compiler.traced_module_path("compiled")) is None:
        return math(q, k, v, *args, **kwargs)
    options = dict(zip(("attn_mask", "dropout_p", "is_causal", "dropout_mask"), args, strict=False))
    call = Call.of(q, k, v, **options, **kwargs)
    has_subclass = any(type(each).__name__ != "FunctionalTensor" for each in call.tensors.values())
    if "dropout_mask" in call.options or has_subclass:
        return math(q, k, v, *args, **kwargs)

    def record(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *results: Tensor) -> list[RecordedCall]:
        call, conventions = Call(q, k, v, options), hooks.matmul_conventions(q, unrounded_inputs=True)
        observed = ObservedCall(call, "compiled", conventions, reports_dropout=True, module_path=module_path)
        return hooks.record(observed, *results)

    is_judged = any(recorder.check for recorder in hooks.recorders)
    call = with_own_gradients(call)
    out, weights = math(call.q, call.k, call.v, **call.options)
    kept = weights != 0 if is_judged and "dropout_p" in call.options else None
    handle = compiler.add_callback(record, call.q, call.k, call.v, call.options, out, kept, upcast=True)
    on_grad_out = functools.partial(compiler.notify_at_run_time, handle, RecordedCall.start_backward)
    on_gradient = functools.partial(compiler.notify_at_run_time, handle, RecordedCall.gradient)
    hook_gradients(call, out, on_grad_out, on_gradient if is_judged else None)
    return out, weights


def _on_fused_forward(kernel: str, op: Any, next_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given, (q, k, v) = hooks.named_arguments(op, args, kwargs), args[:3]
    if q.is_nested:
        return _on_packed_kernel(kernel, "a kernel for nested tensors", next_kernel, *args, **kwargs)
    options = {name: given.get(name) for name in ("dropout_p", "is_causal", "scale")}
    mask = given.get("attn_mask", given.get("attn_bias"))
    with hooks.hidden_from_program():
        call = Call.of(q, k, v, attn_mask=mask, enable_gqa=q.shape[1] != k.shape[1], **options).mapped(Tensor.detach)

    def rerun(other: Call) -> Any:
        new = {name: other.tensors[ours] for name, ours in _TENSOR_PARAMETERS.items() if given.get(name) is not None}
        return next_kernel(**given | new)[0]

    def complete(call: Call) -> Call:
        # Flash attention aligns causality at the bottom right. SDPA gives it no call in which that matters.
        extra_keys = k.shape[2] - q.shape[2]
        return call.with_causal_mask(extra_keys) if kernel == "flash" and options["is_causal"] and extra_keys else call

    recorded = hooks.record(ObservedCall(call, kernel, complete=complete, rerun=rerun))
    try:
        with hooks.unrecorded():
            results = next_kernel(*args, **kwargs)
    finally:
        hooks.notify(recorded, RecordedCall.check_device)
    out, lse = results[:2]
    hooks.notify(recorded, RecordedCall.forward, out)
    if recorded and lse is not None:
        bits = _copy_bits(lse) if any(each.check for each in recorded) else None
        _awaiting_backward[out.untyped_storage()] = _awaiting_backward[lse.untyped_storage()] = recorded, bits
    return results


@hooks.hidden_from_program()
def _copy_bits(lse: Tensor) -> Tensor:
    return lse.new_empty(lse.shape).copy_(lse).flatten().view(torch.uint8)


@hooks.hidden_from_program()
def _find_forward(out: Tensor, lse: Tensor) -> list[RecordedCall]:
    for tensor in (lse, out):
        recorded, bits = _awaiting_backward.get(tensor.untyped_storage(), ([], None))
        if recorded and (bits is None or torch.equal(bits, _copy_bits(lse))):
            return recorded
    return []


def _on_fused_backward(op: Any, next_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = hooks.named_arguments(op, args, kwargs)
    recorded = _find_forward(given["out"], given["logsumexp"])
    names, wanted = ("q", "k", "v", "mask"), given.get("grad_input_mask", (True, True, True, False))
    needs_grad = [name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted]
    hooks.notify(recorded, RecordedCall.start_backward, needs_grad, args[0])
    with hooks.unrecorded():
        gradients = next_kernel(*args, **kwargs)
    for name, gradient in zip(names, gradients, strict=False):
        hooks.notify(recorded, RecordedCall.gradient, name, gradient)
    return gradients


def _on_packed_kernel(kernel: str, name: str, next_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only counts the call of a kernel for packed sequences."""
    hooks.skip(kernel, f"it calls {name} directly")
    with hooks.unrecorded():
        return next_kernel(*args, **kwargs)
