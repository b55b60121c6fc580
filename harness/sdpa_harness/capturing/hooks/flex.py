"""Hooks flex_attention, compiled or not, and restates its score_mod and mask_mod as a mask, a bias and a softcap."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_cases.problem import MAX_TENSOR_ELEMENTS
from sdpa_harness.capturing import dispatch, hooks
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import ObservedCall

_FAR_ABOVE_ANY_CAP = 1e30

Mod = tuple[Callable[..., Tensor], Sequence[Any]]  # This is a score_mod or mask_mod, and the values it closes over.

# A graph that no compiler has lowered, as with aot_eager, runs the operator eagerly and then reports the same call.
_eager_outputs = weakref.WeakSet[torch.UntypedStorage]()


def install(stack: ExitStack) -> None:
    if torch.__version__ >= "2.6":  # Before 2.6, the flex_attention operator had other arguments.
        hooks.when_imported(stack, "torch._higher_order_ops.flex_attention", _hook_operator)


def _hook_operator(stack: ExitStack, module: Any) -> None:
    original = module.FlexAttentionHOP.__call__

    def call_operator(*args: Any, **kwargs: Any) -> Any:
        if hooks.thread.is_unrecorded:  # The operator calls itself again for each stage of dispatch.
            return original(*args, **kwargs)
        return hooks.harmless("flex", _on_call, original, *args, **kwargs)

    dispatch.patch(stack, module.FlexAttentionHOP, "__call__", call_operator)


def _on_call(run: Callable[..., Any], operator: Any, *args: Any, **kwargs: Any) -> Any:
    hooks.thread.reached_torch = True
    with hooks.unrecorded():
        results = run(operator, *args, **kwargs)
    given: list[Any] = [*args, *kwargs.values(), (), ()]  # The last two arguments are optional.
    q, k, v, score_mod, block_mask, scale, _, score_values, mask_values = given[:9]
    blocks = (*block_mask[2:6], *block_mask[-3:-1])  # Partial and full blocks' counts and indices, and their size.
    mods = (score_mod, score_values), (block_mask[-1], mask_values)
    compiler.call_at_run_time("flex", _record, (q, k, v, results[0]), float(scale), blocks, *mods)
    return results


def _record(
    module_path: str | None, tensors: Sequence[Tensor], scale: float, blocks: Sequence[Any], score: Mod, mask: Mod
) -> None:
    kernel = "flex-eager" if module_path is None else "flex"
    if not all(map(hooks.is_plain, tensors)) or hooks.is_under_torch_func(*tensors):
        hooks.skip(kernel, "it is made on a tensor subclass, or under torch.func", module_path)
        return
    if module_path is None:
        _eager_outputs.add(tensors[3].untyped_storage())
    elif tensors[3].untyped_storage() in _eager_outputs:
        return

    def complete(call: Call) -> Call:
        shape = (*call.q.shape[:3], call.k.shape[2])
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise CaseError(f"its score_mod and mask_mod are restated for at most {MAX_TENSOR_ELEMENTS:,} scores")
        visible = _evaluate(mask, shape, call.q.device)
        partial, full = (_in_blocks(blocks[at], blocks[at + 1], blocks[4:], shape) for at in (0, 2))
        if (visible != (visible & partial) | full).any():  # torch's two implementations then differ.
            raise CaseError("its blocks do not agree with its mask_mod")
        call = _with_score_mod(call, score, visible)
        return call if visible.all() else call.masked(_without_repeats(visible))

    q, k, v, out = (each.detach() for each in tensors)
    call = Call.of(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    hooks.record(ObservedCall(call, kernel, hooks.matmul_conventions(q), complete, module_path=module_path), out)


def _evaluate(mod: Mod, shape: Sequence[int], device: torch.device, *scores: Tensor) -> Tensor:
    """Calls a mask_mod, or with scores a score_mod, for every batch item, head, row and key."""
    from torch.nn.attention.flex_attention import create_mask

    def at(item: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return mod[0](*(each[item, head, row, key] for each in scores), item, head, row, key, *mod[1])

    # create_mask needs vmap and function modes, which `hooks.hidden_from_program` has turned off.
    vmap_keys = ("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")
    with torch._C._EnableTorchFunction(), hooks.with_dispatch_keys(*vmap_keys), torch.no_grad():
        return create_mask(at, *shape, device=device)  # type: ignore[misc]


def _in_blocks(counts: Tensor | None, indices: Tensor, sizes: Sequence[int], shape: Sequence[int]) -> Tensor | bool:
    """Returns which scores lie in the listed blocks."""
    if counts is None:
        return False
    rows = torch.arange(shape[2], device=indices.device) // sizes[0]
    keys = torch.arange(shape[3], device=indices.device) // sizes[1]
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.new_zeros(*indices.shape[:-1], max(indices.shape[-1], int(keys[-1]) + 1))
    return listed.scatter_add_(-1, (indices * is_used).long(), is_used.to(listed.dtype)).bool()[:, :, rows][..., keys]


def _with_score_mod(call: Call, score_mod: Mod, visible: Tensor) -> Call:
    """Measures the score_mod's bias and softcap, and tests on the call's own scores that it does nothing else."""
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    k = call.k.repeat_interleave(call.q.shape[1] // call.k.shape[1], 1)
    scores = call.q.to(dtype) @ k.to(dtype).mT * call.options["scale"]
    modify = functools.partial(_evaluate, score_mod, scores.shape, scores.device)
    bias = modify(torch.zeros_like(scores)).to(dtype)
    caps = (modify(torch.full_like(scores, _FAR_ABOVE_ANY_CAP)) - bias)[bias.isfinite()]
    cap = float(caps.median()) if caps.numel() and caps.median() < _FAR_ABOVE_ANY_CAP / 2 else 0.0
    restated = (cap * (scores / cap).tanh() if cap else scores) + bias
    rounding = 8 * torch.finfo(dtype).eps
    agrees = torch.isclose(modify(scores).to(dtype), restated, rounding, rounding * max(cap, 1), equal_nan=True)
    if cap < 0 or (visible & ~agrees).any():
        raise CaseError("its score_mod does more than add a bias or cap the scores")
    if cap:
        call = replace(call, options=call.options | {"softcap": cap})
    return call.with_tensors(mask=_without_repeats(bias)) if bias.any() else call


def _without_repeats(mask: Tensor) -> Tensor:
    """Cuts the batch and head dims to 1 where the mask is the same along them."""
    for dim in (0, 1):
        if (mask == mask.narrow(dim, 0, 1)).all():
            mask = mask.narrow(dim, 0, 1)
    return mask.contiguous()
