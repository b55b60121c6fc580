"""Defines the guard that gives a kernel's backward its saved tensors in the layout that its forward had."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sdpa_harness.guards.calls import Attention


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
        restored = tensor.new_empty_strided(tensor.shape, self._strides)
        # copy_ refuses a dim of stride 0, whose entries are all the same.
        distinct = tuple(slice(None) if stride else slice(1) for stride in self._strides)
        restored[distinct] = tensor[distinct]
        return restored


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
        learns = any(isinstance(each, Tensor) and each.requires_grad for each in (*args, *kwargs.values()))
        if not (learns and torch.is_grad_enabled()):
            return attention(*args, **kwargs)
        if torch.compiler.is_compiling():  # A compiled graph saves its tensors by itself.
            return torch.compiler.disable(with_hooks)(*args, **kwargs)  # type: ignore[no-any-return]
        if torch._C._are_functorch_transforms_active():  # They allow no hooks.
            return attention(*args, **kwargs)
        return with_hooks(*args, **kwargs)

    return guarded
