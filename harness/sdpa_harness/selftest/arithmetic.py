"""Implements correct kernels with the coarser arithmetic that a platform or a user may declare."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class FlushesFp16(Tiled):
    """Its products read fp16 subnormals as 0, as the matrix units of AMD's MI200 do."""

    def product(self, call: Call, left: Tensor, right: Tensor) -> Tensor:
        least = torch.finfo(torch.float16).tiny if call.dtype == torch.float16 else 0
        return left.masked_fill(left.abs() < least, 0) @ right.masked_fill(right.abs() < least, 0)


class TruncatesBf16(Tiled):
    """Converts to bf16 by dropping bits, as Composable Kernel does."""

    def narrowed(self, call: Call, tensor: Tensor) -> Tensor:
        if call.dtype == torch.bfloat16 and tensor.dtype == torch.float32:
            tensor = (tensor.contiguous().view(torch.int32) & -(2**16)).view(torch.float32)
        return tensor.to(call.dtype)


@dataclass(eq=False)
class Unfused(Tiled):
    """Spells attention out as a model's eager code does, with the scores in the inputs' dtype and autograd."""

    def apply(self, call: Call) -> Tensor:
        self.validate(call)
        k, v = (self.per_query_head(call, each) for each in (call.k, call.v))
        scores = call.q @ k.mT * call.scale
        if (bias := self.bias(call)) is not None:
            is_wider = call.mask is not None and call.mask.dtype == torch.float32
            scores = scores + (bias if is_wider else bias.to(call.dtype))
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return (weights * self.keep(call) if call.dropout else weights).to(call.dtype) @ v
