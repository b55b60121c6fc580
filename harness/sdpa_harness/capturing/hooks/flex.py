"""Hears flex_attention, compiled or not, and restates its two functions as a mask, a bias and a softcap."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_cases.kinds.dense import MAX_TENSOR_ELEMENTS
from sdpa_harness.capturing.describe import showing_only
from sdpa_harness.capturing.hooks import common, compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import Sighting
from sdpa_harness.oracle.conventions import Conventions

_FAR_ABOVE_ANY_CAP = 1e30

Function = tuple[Callable[..., Tensor], Sequence[Any]]  # It holds a function and the values that it has captured.


def install(stack: ExitStack) -> None:
    if torch.__version__ >= "2.6":  # Its operator had other arguments before.
        common.when_imported(stack, "torch._higher_order_ops.flex_attention", functools.partial(_hear, stack))


def _hear(stack: ExitStack, module: Any) -> None:
    dispatch = module.FlexAttentionHOP.__call__

    def heard(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if common.thread.is_deaf:  # It calls itself again for each stage of dispatch.
            return dispatch(operator, *args, **kwargs)
        common.thread.met_torch = True
        with common.deaf():
            results = dispatch(operator, *args, **kwargs)
        given: list[Any] = [*args, *kwargs.values(), (), ()]
        q, k, v, score_mod, block_mask, scale, _, score_values, mask_values = given[:9]
        blocks = (*block_mask[2:6], *block_mask[-3:-1])
        functions = (score_mod, score_values), (block_mask[-1], mask_values)
        compiler.report("flex", _on_flex, (q, k, v, results[0]), float(scale), blocks, *functions)
        return results

    common.replace(stack, module.FlexAttentionHOP, "__call__", heard)


def _on_flex(
    path: str | None,
    tensors: Sequence[Tensor],
    scale: float,
    blocks: Sequence[Any],
    score_mod: Function,
    mask_mod: Function,
) -> None:
    kernel = "flex-eager" if path is None else "flex"
    if any(not common.is_plain(each) or torch._C._functorch.is_functorch_wrapped_tensor(each) for each in tensors):
        common.count(kernel, "it is made on a tensor subclass, or under torch.func", path)
        return

    def complete(call: Call) -> Call:
        shape = (*call.q.shape[:3], call.k.shape[2])
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise CaseError(f"its score_mod and mask_mod are restated for at most {MAX_TENSOR_ELEMENTS:,} scores")
        visible = _evaluated(mask_mod, shape, call.q.device)
        listed, whole = (_in_blocks(blocks[at], blocks[at + 1], blocks[4:], shape) for at in (0, 2))
        if (visible != (visible & listed) | whole).any():  # torch's two implementations then differ.
            raise CaseError("its blocks do not agree with its mask_mod")
        call = _with_score_mod(call, score_mod, visible)
        return call if visible.all() else showing_only(call, _unrepeated(visible))

    q, k, v, out = (each.detach() for each in tensors)
    call = Call.of(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    conventions = Conventions(precision=common.matmul_precision(q))
    common.see(Sighting(call, kernel, conventions=conventions, complete=complete, path=path)).forward(out)


def _evaluated(function: Function, shape: Sequence[int], device: torch.device, *scores: Tensor) -> Tensor:
    """Calls a mask_mod, or with scores a score_mod, for every item, head, row and key."""
    from torch.nn.attention.flex_attention import create_mask

    def at(item: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return function[0](*(each[item, head, row, key] for each in scores), item, head, row, key, *function[1])

    with common.with_transforms(), torch.no_grad():
        return create_mask(at, *shape, device=device)  # type: ignore[misc]


def _in_blocks(counts: Tensor | None, indices: Tensor, sizes: Sequence[int], shape: Sequence[int]) -> Tensor | bool:
    """Returns which scores lie in the listed blocks."""
    if counts is None:
        return False
    rows, keys = (
        torch.arange(length, device=indices.device) // size for length, size in zip(shape[2:], sizes, strict=True)
    )
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.new_zeros(*indices.shape[:-1], max(indices.shape[-1], int(keys[-1]) + 1))
    return listed.scatter_add_(-1, (indices * is_used).long(), is_used.to(listed.dtype)).bool()[:, :, rows][..., keys]


def _with_score_mod(call: Call, score_mod: Function, visible: Tensor) -> Call:
    """Reads a bias and a cap off the function, and tests on the call's own scores that it does no more than that."""
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    k = call.k.repeat_interleave(call.q.shape[1] // call.k.shape[1], 1)
    scores = call.q.to(dtype) @ k.to(dtype).mT * call.options["scale"]
    modified = functools.partial(_evaluated, score_mod, scores.shape, scores.device)
    bias = modified(torch.zeros_like(scores)).to(dtype)
    caps = (modified(torch.full_like(scores, _FAR_ABOVE_ANY_CAP)) - bias)[bias.isfinite()]
    cap = float(caps.median()) if caps.numel() and caps.median() < _FAR_ABOVE_ANY_CAP / 2 else 0.0
    restated = (cap * (scores / cap).tanh() if cap else scores) + bias
    rounding = 8 * torch.finfo(dtype).eps
    agrees = torch.isclose(modified(scores).to(dtype), restated, rounding, rounding * max(cap, 1), equal_nan=True)
    if cap < 0 or (visible & ~agrees).any():
        raise CaseError("its score_mod does more than add a bias or cap the scores")
    call = replace(call, options=call.options | ({"softcap": cap} if cap else {}))
    return call.holding(mask=_unrepeated(bias)) if bias.any() else call


def _unrepeated(mask: Tensor) -> Tensor:
    for dim in range(2):
        mask = first if (mask == (first := mask.narrow(dim, 0, 1))).all() else mask
    return mask.contiguous()
