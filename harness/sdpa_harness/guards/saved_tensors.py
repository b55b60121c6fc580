"""Defines the guard that gives a kernel's backward its saved tensors in the layout that its forward had."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sdpa_harness.guards.calls import Attention

_ROW_ALIGNMENT = 8  # torch pads the rows of a mask to this many elements.


class _Save(torch.autograd.Function):
    """Saves a tensor through the caller's hooks, which torch has no public way to call."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class _Saved:
    """One tensor that the kernel saves. The caller's hooks get it after the call, once ours no longer hide them."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor = tensor.detach()
        self._strides = tensor.stride()

    def hand_over(self) -> None:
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
    """Return strides in the same order. Gaps shrink to what aligns the rows, as a view may span a whole cache."""
    closer, extent = list(strides), 1
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] and shape[dim] > 1:
            has_a_gap = 1 < extent < strides[dim]
            closer[dim] = extent + -extent % _ROW_ALIGNMENT if has_a_gap else extent
            extent = closer[dim] * shape[dim]
    return closer


def keep_saved_strides(attention: Attention) -> Attention:
    """Give saved tensors their strides back after a hook, such as that of save_on_cpu, has copied them."""

    def with_hooks(*args: Any, **kwargs: Any) -> Tensor:
        saved: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        with saved_tensors_hooks(pack, _Saved.unpack):
            out = attention(*args, **kwargs)
        while saved:  # Autograd holds on to `pack`, so this list must not keep them.
            saved.pop(0).hand_over()
        return out

    def guarded(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if not learns or any(each.is_nested for each in tensors):
            return attention(*args, **kwargs)
        if torch.compiler.is_compiling():  # A compiled graph saves its tensors by itself.
            return torch.compiler.disable(with_hooks)(*args, **kwargs)  # type: ignore[no-any-return]
        allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        if torch._C._are_functorch_transforms_active() or not allows_hooks:
            return attention(*args, **kwargs)  # No hook can be active here.
        return with_hooks(*args, **kwargs)

    return guarded
