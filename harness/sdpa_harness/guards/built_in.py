"""Defines the built-in guards: workarounds for kernel bugs, written as decorators of a function with SDPA's signature.

Each has an entry in `sdpa_harness.guard_specs`, and its docstring is what `sdpa-harness list guards` shows.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.guard_specs import BUILT_IN_SPECS

Attention = Callable[..., Tensor]
Guard = Callable[[Attention], Attention]

_OPTIONS = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def options_by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that follow Q, K and V, by their names."""
    return {**{_OPTIONS[position]: arg for position, arg in enumerate(args)}, **kwargs}


def is_causal_bias(mask: object) -> bool:
    return type(mask).__name__ == "CausalBias"  # Importing the class would take seconds.


def _mask_tensor(options: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = options.get("attn_mask")
    return None if mask is None or is_causal_bias(mask) or mask.numel() == 0 else mask


def _as_guard(body: Callable[..., Tensor]) -> Guard:
    """Makes a guard of `body(attention, query, key, value, **options)`, which gets SDPA's other arguments by name."""

    def guard(attention: Attention) -> Attention:
        def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return body(attention, query, key, value, **options_by_name(args, kwargs))

        return guarded

    guard.__name__, guard.__qualname__, guard.__doc__ = body.__name__, body.__qualname__, body.__doc__
    return guard


class compose:
    """Combine several guards into one. The first sees the call first."""

    def __init__(self, *guards: Guard) -> None:
        self.guards = guards

    def __call__(self, attention: Attention) -> Attention:
        for guard in reversed(self.guards):
            attention = guard(attention)
        return attention


# Guards that change how tensors lie in memory, but none of their values.

_MASK_ROW_ALIGNMENT = 16  # In elements.
_SAVED_ROW_ALIGNMENT = 8  # torch pads the rows of a mask to this many elements.
_LOAD_BYTES = 16  # GPU kernels load this many at a time.


def contiguous_qkv(attention: Attention) -> Attention:
    """Call .contiguous() on Q, K and V."""

    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return attention(query.contiguous(), key.contiguous(), value.contiguous(), *args, **kwargs)

    return guarded


def _is_misaligned(tensor: Tensor) -> bool:
    """Returns whether a copy would fix misaligned rows. Fused kernels refuse or pad rows that a copy cannot align."""
    size = tensor.element_size()
    if not tensor.numel() or tensor.stride(-1) != 1 or tensor.shape[-1] * size % _LOAD_BYTES:
        return False
    # A storage from DLPack may itself be misaligned. Under torch.func, a tensor has no address to ask for.
    address = tensor.storage_offset() * size if torch._C._are_functorch_transforms_active() else tensor.data_ptr()
    return any(step % _LOAD_BYTES for step in (address, *(size * stride for stride in tensor.stride()[:-1])))


@_as_guard
def align_qkv(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Copy each of Q, K and V whose address or outer strides are no multiples of 16 bytes."""

    def aligned(tensor: Tensor) -> Tensor:
        # .contiguous() would return a dense view as it is, whatever its offset. Dynamo cannot read an offset.
        needs_a_copy = not tensor.is_nested and (torch.compiler.is_compiling() or _is_misaligned(tensor))
        return tensor.clone(memory_format=torch.contiguous_format) if needs_a_copy else tensor

    return attention(aligned(query), aligned(key), aligned(value), **options)


@_as_guard
def expand_mask(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Turn a mask whose query dim is 1 into a stride-0 view of the query's length."""
    mask: Any = options.get("attn_mask")
    has_one_row = mask is not None and not is_causal_bias(mask) and mask.dim() >= 2 and mask.shape[-2] == 1
    if has_one_row and query.shape[-2] != 1:
        options["attn_mask"] = mask.expand(*mask.shape[:-2], query.shape[-2], mask.shape[-1])
    return attention(query, key, value, **options)


@_as_guard
def align_mask(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Copy the mask out to the full shape of the scores, with each row on a multiple of 16 elements."""
    if (mask := _mask_tensor(options)) is not None:
        key_batch = (*key.shape[:-3], 1) if options.get("enable_gqa") else key.shape[:-2]
        batch, keys = torch.broadcast_shapes(query.shape[:-2], key_batch), key.shape[-2]
        padded = mask.new_zeros(*batch, query.shape[-2], keys + -keys % _MASK_ROW_ALIGNMENT)
        options["attn_mask"] = padded[..., :keys].copy_(mask)
    return attention(query, key, value, **options)


@_as_guard
def repeat_kv(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Repeat the heads of K and V in place of enable_gqa."""
    if options.get("enable_gqa") and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], dim=-3) for each in (key, value))
        del options["enable_gqa"]
    return attention(query, key, value, **options)


class _Save(torch.autograd.Function):
    """Saves a tensor through the caller's saved-tensor hooks, which torch has no public way to call."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class _Saved:
    """One tensor that the kernel saves. The caller's hooks get it after the call, when ours are no longer active."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor = tensor.detach()
        self._strides = tensor.stride()

    def pass_to_callers_hooks(self) -> None:
        anchor = torch.empty(0, requires_grad=True)
        self._tensor = _Save.apply(anchor, self._tensor)  # type: ignore[no-untyped-call]

    def unpack(self) -> Tensor:
        node: Any = self._tensor.grad_fn
        tensor: Tensor = node.saved_tensors[0]
        if tensor.stride() == self._strides:
            return tensor
        restored = tensor.new_empty_strided(tensor.shape, _without_gaps(tensor.shape, self._strides))
        # copy_ refuses a dim of stride 0, whose entries are all the same.
        distinct = tuple(slice(None) if stride else slice(1) for stride in self._strides)
        restored[distinct] = tensor[distinct]
        return restored


def _without_gaps(shape: torch.Size, strides: tuple[int, ...]) -> list[int]:
    """Returns compact strides with the same dim order and aligned rows. The original view may span a whole KV cache."""
    compact, extent = list(strides), 1
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] and shape[dim] > 1:
            has_a_gap = 1 < extent < strides[dim]
            compact[dim] = extent + -extent % _SAVED_ROW_ALIGNMENT if has_a_gap else extent
            extent = compact[dim] * shape[dim]
    return compact


def keep_saved_strides(attention: Attention) -> Attention:
    """Give saved tensors their strides back after a hook, such as that of save_on_cpu, has copied them."""

    def with_hooks(*args: Any, **kwargs: Any) -> Tensor:
        saved: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        with saved_tensors_hooks(pack, _Saved.unpack):
            out = attention(*args, **kwargs)
        while saved:  # Autograd holds on to `pack`, so this list must not keep the tensors alive.
            saved.pop(0).pass_to_callers_hooks()
        return out

    def guarded(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if not needs_grad or any(each.is_nested for each in tensors):
            return attention(*args, **kwargs)
        if torch.compiler.is_compiling():  # A compiled graph saves its tensors by itself.
            return torch.compiler.disable(with_hooks)(*args, **kwargs)  # type: ignore[no-any-return]
        allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        if torch._C._are_functorch_transforms_active() or not allows_hooks:
            return attention(*args, **kwargs)  # No hook can be active here.
        return with_hooks(*args, **kwargs)

    return guarded


# Guards that change the inputs' values into mathematically equivalent ones.

HIDDEN_BELOW = -(2**13)  # A mask value below this hides its key. The common fill -1e4 is below it, even in bf16.


def _shift_filled_rows(mask: Tensor, row_max: Tensor) -> Tensor:
    """Shifts each row that holds only a finite fill value so that its maximum is 0. Softmax ignores the shift."""
    return mask - torch.where((row_max < HIDDEN_BELOW) & row_max.isfinite(), row_max, 0)


@_as_guard
def cast_mask(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Cast an additive mask to the query's dtype."""
    mask = _mask_tensor(options)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        # A plain cast would turn a row of finfo.min into one with no visible key.
        options["attn_mask"] = _shift_filled_rows(mask, mask.detach().amax(-1, keepdim=True)).to(query.dtype)
    return attention(query, key, value, **options)


@_as_guard
def rescue_rows(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Unmask each row that sees no key. It gets zeros, or under a finite fill the softmax of its scores."""
    if (mask := _mask_tensor(options)) is None:
        return attention(query, key, value, **options)
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        options["attn_mask"] = mask | empty
    else:
        row_max = mask.detach().amax(-1, keepdim=True)
        empty = row_max == -math.inf
        options["attn_mask"] = _shift_filled_rows(mask, row_max).masked_fill(empty, 0)
    return torch.where(empty, 0, attention(query, key, value, **options))


@_as_guard
def fold_scale(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Multiply Q by an explicit scale, and pass a scale of 1."""
    if options.get("scale") is not None and options["scale"] != 1:
        query, options["scale"] = query * options["scale"], 1.0
    return attention(query, key, value, **options)


# Guards that keep a call away from a kernel.

_SWITCH_LOCK = threading.RLock()  # torch's switches belong to the process, so threads could undo each other's setting.
FUSED_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
if hasattr(SDPBackend, "OVERRIDEABLE"):  # This is XPU's own kernel, which older releases lack.
    FUSED_KERNELS["overrideable"] = SDPBackend.OVERRIDEABLE


def is_enabled(kernel: str) -> bool:
    switch = "mem_efficient" if kernel == "efficient" else kernel
    return bool(getattr(torch._C, f"_get_{switch}_sdp_enabled")())  # `overrideable` has no public getter.


# This is what torch.compiler.assume_constant_result does, but calling that would import Dynamo.
is_enabled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _avoiding(kernel: str, attention: Attention, *, on_cpu: bool = False) -> Attention:
    def guarded(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def call() -> Tensor:
            others = [flag for name, flag in FUSED_KERNELS.items() if name != kernel and is_enabled(name)]
            with sdpa_kernel([*others, SDPBackend.MATH]):
                return attention(query, key, value, *args, **kwargs)

        if query.is_cpu != on_cpu:
            return attention(query, key, value, *args, **kwargs)
        if torch.compiler.is_compiling():
            return call()
        with _SWITCH_LOCK:
            return call()

    return guarded


def avoid_cpu(attention: Attention) -> Attention:
    """Let torch choose any kernel but the fused CPU one."""
    return _avoiding("flash", attention, on_cpu=True)


def avoid_efficient(attention: Attention) -> Attention:
    """Let torch choose any kernel but memory-efficient attention."""
    return _avoiding("efficient", attention)


def avoid_flash(attention: Attention) -> Attention:
    """Let torch choose any kernel but flash attention."""
    return _avoiding("flash", attention)


def avoid_cudnn(attention: Attention) -> Attention:
    """Let torch choose any kernel but cuDNN."""
    return _avoiding("cudnn", attention)


@_as_guard
def reject_invalid(attention: Attention, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Raise on the invalid calls that some kernels answer or crash on."""
    mask, keys = _mask_tensor(options), key.shape[-2]
    if value.shape[-2] != keys:
        raise RuntimeError(f"there are {keys} keys and {value.shape[-2]} values")
    if options.get("enable_gqa") and query.shape[-3] and not (key.shape[-3] and value.shape[-3]):
        raise RuntimeError("with enable_gqa, K and V need at least one head")
    if mask is not None and options.get("is_causal"):
        raise RuntimeError("is_causal takes no mask")
    if mask is not None and mask.dim() and mask.shape[-1] not in (1, keys):
        raise RuntimeError(f"the mask covers {mask.shape[-1]} keys, and there are {keys}")
    return attention(query, key, value, **options)


BUILT_IN: dict[str, Guard] = {name: globals()[name.replace("-", "_")] for name in BUILT_IN_SPECS}
