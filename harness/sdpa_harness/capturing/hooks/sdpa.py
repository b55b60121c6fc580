"""Hears `scaled_dot_product_attention` as eager code calls it, and MATH where it is compiled into plain operators."""

import contextlib
import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.backends.families.torch_sdpa import chosen_kernel
from sdpa_harness.backends.registry import BUILT_IN
from sdpa_harness.capturing.hooks import common, compiler, forced_backend, unwrapping
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.capturing.live_check import follow_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import Sighting
from sdpa_harness.guards.calls import by_name
from sdpa_harness.oracle.conventions import Conventions

_MATH = common.operator("_scaled_dot_product_attention_math")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MATHS_OPTIONS = ("attn_mask", "dropout_p", "is_causal", "dropout_mask")


def install(stack: ExitStack) -> None:
    common.forget_dispatch(stack, common.operator("scaled_dot_product_attention"))
    stack.enter_context(intercepting(_on_call))
    _MATH.py_kernels[_COMPOSITE] = _on_traced_math  # Only tracers use the kernels of this table.
    common.forget_dispatch(stack, _MATH)
    stack.callback(_MATH.py_kernels.pop, _COMPOSITE)
    common.when_imported(stack, "torch.nested._internal.ops", functools.partial(_hear_jagged, stack))


def _on_call(call: Call) -> Tensor:
    common.thread.met_torch = True
    if common.thread.is_deaf:
        return call.on()
    if compiler.is_tracing():
        return forced_backend.traced(call)
    if not all(map(common.is_plain, call.tensors.values())):
        return _on_subclass(call)
    if call.q.is_nested or any(map(torch._C._functorch.is_functorch_wrapped_tensor, call.tensors.values())):
        with common.deaf():
            return _seen_unwrapped(call, call.on())
    with contextlib.suppress(common.NotTaken):
        return forced_backend.eager(call)
    kernel = _kernel_for(call)
    sighting = Sighting(
        call, kernel, conventions=_conventions(kernel, call.q), again=functools.partial(_again_on, kernel)
    )
    return common.attend(sighting, common.deaf()(Call.on), fused=kernel != "math")


def _kernel_for(call: Call) -> str:
    try:
        return chosen_kernel(call.q, call.k, call.v, **call.options) or "default"
    except RuntimeError:  # The call itself will raise it again.
        return "default"


def _conventions(kernel: str, q: Tensor) -> Conventions:
    return Conventions(precision=common.matmul_precision(q) if kernel in ("math", "default") else None)


def _again_on(kernel: str, call: Call) -> Tensor:
    """torch might choose another kernel for tensors that need no gradient."""
    flag = BUILT_IN[kernel].sdpa_flag
    with sdpa_kernel(getattr(SDPBackend, flag)) if flag else contextlib.nullcontext():
        return call.on()


def _on_subclass(call: Call) -> Tensor:
    """A subclass such as DTensor hands plain tensors to a fused kernel, where another listener hears them."""
    before = common.thread.heard
    out = call.on()
    if common.thread.heard == before:
        kind = next(type(each).__name__ for each in call.tensors.values() if not common.is_plain(each))
        common.count("math", f"it is made on the tensor subclass {kind}")
    return out


def _seen_unwrapped(call: Call, out: Tensor) -> Tensor:
    with torch._C._DisableFuncTorch(), torch.no_grad():
        plain, plain_out = (unwrapping.padded if call.q.is_nested else unwrapping.unbatched)(call, out)
    common.see(Sighting(plain, "default", conventions=_conventions("default", plain.q))).forward(plain_out)
    return out


def _hear_jagged(stack: ExitStack, module: Any) -> None:
    """Nested tensors of the jagged layout choose their kernel in Python."""
    attention = module.jagged_scaled_dot_product_attention

    def heard(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if common.thread.is_deaf or compiler.is_tracing():
            return attention(query, key, value, *args, **kwargs)
        call = Call.of(query, key, value, **by_name(args, kwargs))
        with common.deaf():
            return _seen_unwrapped(call, call.on(attention))

    common.replace(stack, module, "jagged_scaled_dot_product_attention", heard)


def _on_traced_math(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    math = functools.partial(_MATH._op_dk, _COMPOSITE)
    if (path := compiler.traced_path("compiled")) is None:
        return math(q, k, v, *args, **kwargs)
    call = Call.of(q, k, v, **dict(zip(_MATHS_OPTIONS, args, strict=False)), **kwargs)
    if "dropout_mask" in call.options or not all(map(_is_traced_as_plain, call.tensors.values())):
        return math(q, k, v, *args, **kwargs)
    checks = any(recorder.settings.check for recorder in common.recorders)
    call = with_own_gradients(call)
    out, weights = math(call.q, call.k, call.v, **call.options)
    kept = weights != 0 if checks and "dropout_p" in call.options else None
    ticket = compiler.tap(_on_compiled_math, path, call.q, call.k, call.v, call.options, out, kept, widened=True)
    follow_gradients(call, out, compiler.LaterFollowers(ticket), of_inputs=checks)
    return out, weights


def _is_traced_as_plain(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FunctionalTensor"


def _on_compiled_math(
    path: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], out: Tensor, kept: Tensor | None
) -> common.Followers:
    conventions = Conventions(precision=common.matmul_precision(q), unrounded_inputs=True)
    sighting = Sighting(Call(q, k, v, options), "compiled", conventions=conventions, shows_weights=True, path=path)
    followers = common.see(sighting)
    followers.forward(out, kept)
    return followers
