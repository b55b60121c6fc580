"""Hooks torch's fused attention kernels, which compiled and exported code calls directly."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.capturing import hooks
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import ObservedCall, RecordedCall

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
    for name, kernel in _FUSED_KERNELS.items():
        if hasattr(torch.ops.aten, f"{name}_backward"):  # Older releases of torch lack some kernels.
            forward, backward = (getattr(torch.ops.aten, each).default for each in (name, f"{name}_backward"))
            hooks.before_kernel(stack, forward, kernel, functools.partial(_on_fused_forward, kernel, forward))
            hooks.before_kernel(stack, backward, kernel, functools.partial(_on_fused_backward, backward))
    for kernel in ("flash", "efficient", "cudnn"):
        name = f"_{kernel}_attention_forward"
        if op := getattr(torch.ops.aten, name, None):
            hooks.before_kernel(stack, op.default, kernel, functools.partial(_on_packed_kernel, kernel, name))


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
        return op(**given | new)[0]

    def complete(call: Call) -> Call:
        # Flash attention aligns causality at the bottom right. SDPA gives it no call in which that matters.
        extra_keys = k.shape[2] - q.shape[2]
        return call.with_causal_mask(extra_keys) if kernel == "flash" and options["is_causal"] and extra_keys else call

    observed = ObservedCall(call, kernel, complete=complete, rerun=rerun)
    with hooks.own_random_stream(observed):
        recorded = hooks.record(observed)
        try:
            with hooks.unrecorded():
                results = next_kernel(*args, **kwargs)
        finally:
            hooks.notify(recorded, RecordedCall.check_device)
        out, lse = results[:2]
        hooks.notify(recorded, RecordedCall.forward, out)
    hooks.notify(recorded, RecordedCall.end_check_unless_trusted)
    if any(each.described for each in recorded) and lse is not None:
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
    eager, hooks.thread.in_backward = hooks.thread.in_backward, ()
    saved = {"q": given["query"], "k": given["key"], "v": given["value"], "out": given["out"]}
    hooks.notify(eager, RecordedCall.compare_saved_tensors, saved)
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
