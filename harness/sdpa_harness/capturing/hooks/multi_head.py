"""Hooks the two paths of nn.MultiheadAttention that make no SDPA call: the one that returns weights, and the fast path.

Both are recognised by their batched matmuls, and recorded as the SDPA call that would give the same output.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.capturing import dispatch, hooks
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.module_names import frames, variables_of
from sdpa_harness.capturing.recorder import ObservedCall

_FORWARD = F.multi_head_attention_forward.__code__
_FAST_PATH = torch.ops.aten._native_multi_head_attention.default
_NEARBY_FRAMES = 16  # Our own frames and those of the program's modes lie between a matmul and its caller.
_KEY_PADDING = 1  # This is the fast path's `mask_type` for a mask of the shape (batch, keys).

# This holds each thread's operands of Q @ K.mT until the matmul with V is seen.
_score_operands = ContextVar[tuple[Tensor, ...]]("score_operands", default=())
# While the fast path runs, this holds its arguments. The hooks add "qkv", and later "out".
_fast_path = ContextVar[dict[str, Any] | None]("fast_path", default=None)


def install(stack: ExitStack) -> None:
    aten = torch.ops.aten
    # torch.compile's tracer goes through the autograd keys too, and inference mode skips them.
    for op in (aten.bmm.default, aten.baddbmm.default):
        hooks.before_kernel(stack, op, "multi-head", _on_matmul, (*dispatch.AUTOGRAD_KEYS, dispatch.ABOVE_DEVICES))
    hooks.before_kernel(stack, _FAST_PATH, "multi-head-fast", _on_fast_path)
    hooks.before_kernel(stack, aten._transform_bias_rescale_qkv.default, "multi-head-fast", _on_projections)
    hooks.before_kernel(stack, aten.bmm.out, "multi-head-fast", _on_matmul_in_place)


def _on_matmul(next_kernel: Callable[..., Tensor], *operands: Tensor, **factors: Any) -> Tensor:
    caller = next((each for each in itertools.islice(frames(), _NEARBY_FRAMES) if each.f_code is _FORWARD), None)
    with hooks.unrecorded():
        product = next_kernel(*operands, **factors)
    # The projections may use bmm too. The local variables that the caller has set so far tell the matmuls apart.
    variables = variables_of(caller) if caller else {}
    if "q_scaled" in variables and "attn_output_weights" not in variables:
        _score_operands.set(operands)
    elif _score_operands.get() and "attn_output_weights" in variables:
        (*masks, q, transposed_k), (weights, v) = _score_operands.get(), operands
        _score_operands.set(())
        if compiler.is_tracing() or not hooks.is_under_torch_func(q, v, product):
            kept = weights != 0 if variables["dropout_p"] else None
            arguments = (variables["num_heads"], variables["dropout_p"], [q, transposed_k, v, *masks], kept, product)
            compiler.call_at_run_time("multi-head", _record_matmuls, *arguments, upcast=True)
        else:
            hooks.skip("multi-head", "it is made under torch.func")
    return product


def _record_matmuls(
    module_path: str | None, heads: int, dropout_p: float, inputs: list[Tensor], kept: Tensor | None, out: Tensor
) -> None:
    q, transposed_k, v, *masks = inputs

    def split_heads(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor.detach(), 0, (-1, heads if len(tensor) == len(q) else 1))

    if not all(map(hooks.is_plain, (q, transposed_k, v))):
        hooks.skip("multi-head", f"it is made on the tensor subclass {type(q).__name__}")
        return
    with hooks.hidden_from_program():
        mask = split_heads(masks[0]) if masks else None
        call = Call.of(*map(split_heads, (q, transposed_k.mT, v)), attn_mask=mask, dropout_p=dropout_p, scale=1.0)
        conventions = hooks.matmul_conventions(q, unfused=True, unrounded_inputs=bool(module_path))
        observed = ObservedCall(call, "multi-head", conventions, reports_dropout=True, module_path=module_path)
        hooks.record(observed, split_heads(out), kept)


def _on_fast_path(next_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The fast path's projections are inside it, so its Q, K, V and output are taken from the operators it calls."""
    given, before = hooks.named_arguments(_FAST_PATH, args, kwargs), hooks.thread.reported_calls
    _fast_path.set(given)
    try:
        results = next_kernel(*args, **kwargs)
    finally:
        _fast_path.set(None)
    if "out" in given:
        _record_fast_path(given)
    elif hooks.thread.reported_calls == before:  # On a GPU the fast path may have called SDPA.
        hooks.skip("multi-head-fast", "it is made inside one kernel")
    return results


def _on_projections(next_kernel: Callable[..., Any], *args: Any) -> Any:
    qkv = next_kernel(*args)
    if given := _fast_path.get():
        given["qkv"] = (qkv[0].clone(), *qkv[1:])  # The output will overwrite Q.
    return qkv


def _on_matmul_in_place(next_kernel: Callable[..., Tensor], *operands: Tensor, out: Tensor) -> Tensor:
    next_kernel(*operands, out=out)
    if (given := _fast_path.get()) and "qkv" in given:
        given["out"] = out
    return out


@hooks.hidden_from_program()
def _record_fast_path(given: dict[str, Any]) -> None:
    query, mask = given["query"], given.get("mask")
    if mask is not None and given.get("mask_type") == _KEY_PADDING:
        mask = mask[:, None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask
    call = Call.of(*given["qkv"], attn_mask=mask, scale=1.0)
    if query.is_nested:
        lengths = [len(item) for item in query.unbind()]
        call = call.with_padding_mask(lengths, lengths)
    observed = ObservedCall(call, "multi-head-fast", hooks.matmul_conventions(call.q, unfused=True))
    hooks.record(observed, given["out"].view(call.q.shape))
