"""Hears torch's fused kernels where code calls them directly, as compiled and exported code does."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.capturing.describe import causal_as_mask
from sdpa_harness.capturing.hooks import common
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import Sighting

_KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_fused_attention_overrideable": "overrideable",
}
_PACKED_KERNELS = {
    "_flash_attention_forward": "flash",
    "_efficient_attention_forward": "efficient",
    "_cudnn_attention_forward": "cudnn",
}
_PARAMETERS = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask", "attn_bias": "mask"}

# A backward gets its forward's output and log-sum-exp, and nothing else ties the two together. A compiler may copy
# either one, or use its memory again, so a forward is found by either storage and confirmed by the log-sum-exp's bits.
_awaiting_backward = weakref.WeakKeyDictionary[Any, tuple[common.Followers, Tensor | None]]()


def install(stack: ExitStack) -> None:
    for name, kernel in _KERNELS.items():
        if (forward := common.operator(name)) and (backward := common.operator(f"{name}_backward")):
            common.before_kernel(stack, forward, functools.partial(_on_forward, kernel, _parameters(forward)))
            common.before_kernel(stack, backward, functools.partial(_on_backward, _parameters(backward)))
    for name, kernel in _PACKED_KERNELS.items():
        if op := common.operator(name):
            common.before_kernel(stack, op, functools.partial(_on_packed, kernel, name))


def _parameters(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _on_forward(kernel: str, parameters: list[str], proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(parameters, args, strict=False)) | kwargs
    q, k, v = args[:3]
    if q.is_nested:
        return _on_packed(kernel, "a kernel for nested tensors", proceed, *args, **kwargs)
    options = {name: given.get(name) for name in ("dropout_p", "is_causal", "scale")}
    mask = given.get("attn_mask", given.get("attn_bias"))
    with common.quietly():
        call = Call.of(q, k, v, attn_mask=mask, enable_gqa=q.shape[1] != k.shape[1], **options).mapped(Tensor.detach)

    def again(other: Call) -> Tensor:
        tensors = {name: other.tensors[ours] for name, ours in _PARAMETERS.items() if given.get(name) is not None}
        positional = (tensors.pop(name, arg) for name, arg in zip(parameters, args, strict=False))
        out: Tensor = proceed(*positional, **kwargs | {name: tensors[name] for name in kwargs.keys() & tensors})[0]
        return out

    def complete(call: Call) -> Call:
        """Flash attention aligns causality at the bottom right. SDPA keeps the calls from it in which that matters."""
        surplus = k.shape[2] - q.shape[2]
        return causal_as_mask(call, surplus) if kernel == "flash" and options["is_causal"] and surplus else call

    followers = common.see(Sighting(call, kernel, complete=complete, again=again))
    with followers.watching(), common.deaf():
        results = proceed(*args, **kwargs)
    followers.forward(results[0])
    if followers.examinations and results[1] is not None:
        awaiting = followers, _bits(results[1]) if followers.judge else None
        _awaiting_backward.update({each.untyped_storage(): awaiting for each in results[:2]})
    return results


@common.quietly()
def _bits(lse: Tensor) -> Tensor:
    return lse.new_empty(lse.shape).copy_(lse).flatten().view(torch.uint8)


@common.quietly()
def _followers_of(out: Tensor, lse: Tensor) -> common.Followers | None:
    found = filter(None, (_awaiting_backward.get(each.untyped_storage()) for each in (lse, out)))
    return next((followers for followers, bits in found if bits is None or torch.equal(bits, _bits(lse))), None)


def _on_backward(parameters: list[str], proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(parameters, args, strict=False)) | kwargs
    followers = _followers_of(given["out"], given["logsumexp"])
    if followers is None:
        return proceed(*args, **kwargs)
    wanted = given.get("grad_input_mask", (True, True, True, False))
    learned = [name for name, is_wanted in zip(("q", "k", "v", "mask"), wanted, strict=True) if is_wanted]
    followers.start_backward(learned, args[0])
    with common.deaf():
        gradients = proceed(*args, **kwargs)
    for name, gradient in zip(("q", "k", "v", "mask"), gradients, strict=False):
        if name in learned and gradient is not None:
            followers.gradient(name, gradient)
    return gradients


def _on_packed(kernel: str, name: str, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    common.count(kernel, f"it calls {name} directly")
    with common.deaf():
        return proceed(*args, **kwargs)
