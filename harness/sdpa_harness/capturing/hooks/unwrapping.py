"""Restates a call on nested tensors, or one under torch.func, as a call on plain tensors."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.utils.rnn import pad_sequence

from sdpa_harness.capturing.describe import showing_only
from sdpa_harness.capturing.intercept import Call


def padded(call: Call, out: Tensor) -> tuple[Call, Tensor]:
    """Pads each sequence with zeros. The added queries see no key, so their output is zero too."""
    (q, rows), (k, keys), (v, _), (out, _) = map(_padded, (call.q, call.k, call.v, out))
    return within_lengths(call.holding(q=q, k=k, v=v), rows, keys), out


def within_lengths(call: Call, rows: list[int], keys: list[int]) -> Call:
    def is_used(lengths: list[int], tensor: Tensor) -> Tensor:
        positions = torch.arange(tensor.shape[-2], device=tensor.device)
        return positions < positions.new_tensor(lengths).view(-1, *(1,) * (tensor.dim() - 2))

    return showing_only(call, is_used(rows, call.q).unsqueeze(-1) & is_used(keys, call.k).unsqueeze(-2))


def _padded(nested: Tensor) -> tuple[Tensor, list[int]]:
    items = [item.detach().movedim(-2, 0) for item in nested.unbind()]
    return pad_sequence(items, batch_first=True).movedim(1, -2), [len(item) for item in items]


def unbatched(call: Call, out: Tensor) -> tuple[Call, Tensor]:
    """Gives all tensors a leading dim for each level of vmap, of size 1 where a tensor is not mapped."""
    peeled = {name: _peeled(tensor) for name, tensor in {**call.tensors, "out": out}.items()}
    levels, plain = sorted({level for _, own in peeled.values() for level in own}), {}
    for name, (tensor, own) in peeled.items():
        leading = tuple(slice(None) if level in own else None for level in levels)
        missing = (None,) * (out.dim() + len(own) - tensor.dim()) if levels else ()
        plain[name] = tensor[leading + missing].detach()
    out = plain.pop("out")
    return call.holding(**plain), out


def _peeled(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Returns the plain tensor inside, and the levels of vmap to which its leading dims belong."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor, []
    inner, levels = _peeled(_functorch.get_unwrapped(tensor))
    if not _functorch.is_batchedtensor(tensor):
        return inner, levels
    moved = inner.movedim(len(levels) + _functorch.maybe_get_bdim(tensor), len(levels))
    return moved, [*levels, _functorch.maybe_get_level(tensor)]
