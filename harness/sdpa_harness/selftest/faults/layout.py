"""Plants faults that take strides and offsets for granted."""

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


def restrided(tensor: Tensor, strides: dict[int, int], shift: int = 0) -> Tensor:
    """Returns what a kernel reads with those strides. Unlike a real read, it wraps around at the buffer's end."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    address = torch.tensor(tensor.storage_offset() + shift, device=tensor.device)
    for dim, size in enumerate(tensor.shape):
        address = address[..., None] + strides.get(dim, tensor.stride(dim)) * torch.arange(size, device=tensor.device)
    return memory[address % len(memory)]


class _LayoutFault(Tiled):
    """The faults of this family take strides and offsets for granted."""

    family = "layout"


class ValueWithKeyRowStride(_LayoutFault):
    """Steps from one block of V to the next with K's row stride."""

    def read(self, call: Call) -> None:
        if call.keys > self.key_block and call.k.stride(2) != call.v.stride(2):
            shift = self.key_block * (call.k.stride(2) - call.v.stride(2))
            later = restrided(call.v[:, :, self.key_block :], {}, shift)
            call.v = torch.cat([call.v[:, :, : self.key_block], later], dim=2)


class LastStrideTakenAsOne(_LayoutFault):
    """Reads K's features as if they were adjacent."""

    def read(self, call: Call) -> None:
        if call.k.stride(3) != 1:
            call.k = restrided(call.k, {3: 1})


class BatchStrideFromShape(_LayoutFault):
    """Computes V's batch stride from its shape, so only the first batch item is right."""

    def read(self, call: Call) -> None:
        if call.v.stride(0) != call.v[0].numel():
            call.v = restrided(call.v, {0: call.v[0].numel()})


class PointerRoundedDown(_LayoutFault):
    """Rounds Q's address down to 16 bytes."""

    def read(self, call: Call) -> None:
        if misalignment := call.q.data_ptr() % 16:
            call.q = restrided(call.q, {}, -misalignment // call.q.element_size())


class ZeroStrideTakenAsDense(_LayoutFault):
    """Takes a head stride of 0 in K for "not given"."""

    def read(self, call: Call) -> None:
        if call.k.stride(1) == 0:
            call.k = restrided(call.k, {1: call.k[0, 0].numel()})


class GradOutTakenAsContiguous(_LayoutFault):
    """Reads grad_out with the strides of a contiguous output."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        return super().backward(call, restrided(grad_out, dict(enumerate(call.saved["out"].stride()))))


class MaskRowStrideFromShape(_LayoutFault):
    """Takes a mask's width for its row stride."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.stride(-2) > call.mask.shape[-1]:
            call.mask = restrided(call.mask, {call.mask.dim() - 2: call.mask.shape[-1]})


class OutputWithQueryHeadDim(_LayoutFault):
    """Gives the output Q's head dim."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        return torch.nn.functional.pad(out, (0, call.q.shape[3] - out.shape[3])).to(call.dtype)


class ReadsPastTheLastValue(_LayoutFault):
    """Loads one row of V too many, and multiplies it by a weight of 0."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.keys % self.key_block:
            out = out + 0 * self.per_query_head(call, restrided(call.v[:, :, -1:], {}, call.v.stride(2)))
        return out.to(call.dtype)
