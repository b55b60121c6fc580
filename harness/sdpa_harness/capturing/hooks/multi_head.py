"""Hears the two paths of nn.MultiheadAttention that make no SDPA call, by the matrix products that they make."""

import itertools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_harness.capturing import module_names
from sdpa_harness.capturing.hooks import common, compiler, unwrapping
from sdpa_harness.capturing.intercept import AUTOGRAD_KEYS, Call
from sdpa_harness.capturing.recorder import Sighting
from sdpa_harness.oracle.conventions import Conventions

_FORWARD = F.multi_head_attention_forward.__code__
_NEARBY_FRAMES = 10  # Our own frames and those of the program's modes lie between a product and its caller.
_KEY_PADDING = 1  # This is the fast path's `mask_type` for a mask of the shape (batch, keys).


class _Thread(threading.local):
    scores_of: tuple[Any, ...] = ()  # These are the operands of the first product, until the second is made.
    fast_path: dict[str, Any] | None = None


_thread = _Thread()


def install(stack: ExitStack) -> None:
    for op in map(common.operator, ("bmm", "baddbmm")):
        common.before_autograd(stack, op, _on_product, AUTOGRAD_KEYS)
        common.before_kernel(stack, op, _on_product)  # Inference mode reaches only this one.
    common.before_kernel(stack, common.operator("_native_multi_head_attention"), _on_fast_path)
    common.before_kernel(stack, common.operator("_transform_bias_rescale_qkv"), _on_projections)
    common.before_kernel(stack, common.operator("bmm.out"), _on_product_in_place)


def _sighting(call: Call, kernel: str, path: str | None, **more: Any) -> Sighting:
    conventions = Conventions(unfused=True, precision=common.matmul_precision(call.q), unrounded_inputs=bool(path))
    return Sighting(call, kernel, conventions=conventions, path=path, **more)


def _on_product(proceed: Callable[..., Tensor], *operands: Tensor, **factors: Any) -> Tensor:
    caller = next(
        (each for each in itertools.islice(module_names.frames(), _NEARBY_FRAMES) if each.f_code is _FORWARD), None
    )
    with common.deaf():
        product = proceed(*operands, **factors)
    names = caller.f_locals if caller else {}
    # The projections before and after the attention may make products too.
    if "q_scaled" in names and "attn_output_weights" not in names:
        _thread.scores_of = operands
    elif _thread.scores_of and "attn_output_weights" in names:
        (*mask, q, transposed_k), (weights, v), _thread.scores_of = _thread.scores_of, operands, ()
        if compiler.is_tracing() or not any(map(torch._C._functorch.is_functorch_wrapped_tensor, (q, v, product))):
            kept = weights != 0 if names["dropout_p"] else None
            arguments = (names["num_heads"], names["dropout_p"], q, transposed_k, v, mask, kept, product)
            compiler.report("multi-head", _on_weighted, *arguments, widened=True)
        else:
            common.count("multi-head", "it is made under torch.func")
    return product


def _on_weighted(
    path: str | None,
    heads: int,
    dropout_p: float,
    q: Tensor,
    transposed_k: Tensor,
    v: Tensor,
    masks: list[Tensor],
    kept: Tensor | None,
    out: Tensor,
) -> None:
    def by_head(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor.detach(), 0, (-1, heads if len(tensor) == len(q) else 1))

    if not all(map(common.is_plain, (q, transposed_k, v))):
        common.count("multi-head", f"it is made on the tensor subclass {type(q).__name__}")
        return
    with common.quietly():
        mask = by_head(masks[0]) if masks else None
        call = Call.of(*map(by_head, (q, transposed_k.mT, v)), attn_mask=mask, dropout_p=dropout_p, scale=1.0)
        common.see(_sighting(call, "multi-head", path, shows_weights=True)).forward(by_head(out), kept)


def _on_fast_path(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The fast path's projections are inside it, so its Q, K, V and output are taken from the operators it calls."""
    names = (each.name for each in common.operator("_native_multi_head_attention")._schema.arguments)
    given, before = dict(zip(names, args, strict=False)) | kwargs, common.thread.heard
    _thread.fast_path = given
    try:
        results = proceed(*args, **kwargs)
    finally:
        _thread.fast_path = None
    if "out" in given:
        with common.quietly():
            call = _fast_call(given)
            common.see(_sighting(call, "multi-head-fast", None)).forward(given["out"].view(call.q.shape))
    elif common.thread.heard == before:  # On a GPU it may have called SDPA.
        common.count("multi-head-fast", "it is made inside one kernel")
    return results


def _on_projections(proceed: Callable[..., Any], *args: Any) -> Any:
    qkv = proceed(*args)
    if _thread.fast_path is not None:
        _thread.fast_path["qkv"] = (qkv[0].clone(), *qkv[1:])  # Q's memory will take the output.
    return qkv


def _on_product_in_place(proceed: Callable[..., Tensor], *operands: Tensor, out: Tensor) -> Tensor:
    proceed(*operands, out=out)
    if _thread.fast_path is not None and "qkv" in _thread.fast_path:
        _thread.fast_path["out"] = out
    return out


def _fast_call(given: dict[str, Any]) -> Call:
    query, mask = given["query"], given.get("mask")
    if mask is not None:
        mask = mask[:, None, None] if given.get("mask_type") == _KEY_PADDING else mask
        mask = ~mask if mask.dtype == torch.bool else mask
    call = Call.of(*given["qkv"], attn_mask=mask, scale=1.0)
    if not query.is_nested:
        return call
    lengths = query._nested_tensor_size()[:, 0].tolist()
    return unwrapping.within_lengths(call, lengths, lengths)
