"""Tells whether a backward gets the tensors that its forward has saved. A program's saved-tensor hooks may change them.

Hooks that offload or recompute give the same values back. After hooks that compress, no gradient can be judged.
"""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def visible_hooks() -> Hooks | None:
    """Returns the pack and unpack hooks that are active. Before 2.8, torch does not show them."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top_hooks(False) if top_hooks else None


def autograd_axis() -> str:
    """Tells whether save_on_cpu will give the backward contiguous copies."""
    hooks = visible_hooks()
    if not hooks or not getattr(hooks[0], "__qualname__", "").startswith("save_on_cpu."):
        return "plain"
    return "save_on_cpu" if inspect.getclosurevars(hooks[0]).nonlocals.get("pin_memory") else "plain"


def _are_torchs(hooks: Hooks) -> bool:
    return getattr(hooks[0], "__module__", None) in ("torch.autograd.graph", "torch.utils.checkpoint")


def may_be_changed() -> bool:
    """Returns whether hooks are active that are not known to be torch's own."""
    if hooks := visible_hooks():
        return not _are_torchs(hooks)
    try:
        with disable_saved_tensors_hooks("a hook is active"):
            return False
    except RuntimeError:
        return True


@contextlib.contextmanager
def comparing(
    hooks: Hooks, originals: dict[int, Tensor], checksum: Callable[[Tensor], Hashable], on_change: Callable[[], None]
) -> Iterator[None]:
    """Puts the program's hooks back on top, and calls `on_change` whenever they unpack other values than they got.

    `originals` has the program's tensor for the id of each alias of ours. A hook may treat a parameter differently.
    """

    def pack(tensor: Tensor) -> tuple[Hashable, Any]:
        # A checkpoint recomputes from inputs that outer hooks may have changed. What a kernel saves besides its
        # inputs may be uninitialised, as a seed is without dropout, and so may differ in any case.
        is_compared = not _are_torchs(hooks) or tensor.requires_grad or tensor.dim() == 4
        return checksum(tensor) if is_compared else None, hooks[0](originals.get(id(tensor), tensor))

    def unpack(packed: tuple[Hashable, Any]) -> Tensor:
        tensor = hooks[1](packed[1])
        if packed[0] is not None and checksum(tensor) != packed[0]:
            on_change()
        return tensor

    try:
        with saved_tensors_hooks(pack, unpack):
            yield
    finally:
        originals.clear()  # The graph keeps `pack`, and must not keep these with it.
