"""Plants faults that involve memory, caches and the process."""

import os
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.selftest.faults.layout import restrided
from sdpa_harness.selftest.tiled import Call, Tiled


class _StateFault(Tiled):
    """The faults of this family involve memory, caches and the process."""

    family = "state"


class _Remembers(_StateFault):
    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._plans: dict[object, Any] = {}

    def planned(self, call: Call, now: Any, *key: object) -> Any:
        """Returns the value that the first call of these shapes gave as `now`."""
        return self._plans.setdefault((call.q.shape, call.k.shape, call.v.shape, *key), now)


class PlanIgnoresStrides(_Remembers):
    """Caches V's strides by shape."""

    def read(self, call: Call) -> None:
        if (strides := self.planned(call, call.v.stride())) != call.v.stride():
            call.v = restrided(call.v, dict(enumerate(strides)))


class PlanIgnoresScale(_Remembers):
    """Caches the scale by shape."""

    def read(self, call: Call) -> None:
        call.scale = self.planned(call, call.scale)


class PlanIgnoresDtype(_Remembers):
    """Caches by shape and element size whether V is fp16 or bf16."""

    def read(self, call: Call) -> None:
        call.v = call.v.view(self.planned(call, call.dtype, call.v.element_size()))


class OutputBufferReused(_Remembers):
    """Returns the same buffer for every call of one shape."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        buffer: Tensor = self.planned(call, out.to(call.dtype), call.dtype)
        return buffer.copy_(out).detach()


class StatisticsSharedByCalls(_Remembers):
    """Keeps the rows' maxima for the backward in one workspace for each shape."""

    def forward(self, call: Call) -> Tensor:
        out = super().forward(call)
        call.saved["peak"] = self.planned(call, call.saved["peak"], call.dtype).copy_(call.saved["peak"])
        return out


class ForwardVaries(_Remembers):
    """Walks the blocks in another order on every other call."""

    def read(self, call: Call) -> None:
        self.reverse = not self.reverse


class EmptyRowsUnwritten(_StateFault):
    """Skips the store for rows with no visible key, into memory that happens to be zero."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        stale = torch.empty_like(out)
        return torch.where((out == 0).all(-1, keepdim=True), stale * 0, out).to(call.dtype)


class ScalesQueryInPlace(_StateFault):
    """Leaves its scale in the caller's Q."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.q.is_contiguous() and not call.q.requires_grad:
            call.q.mul_(call.scale)
        return out.to(call.dtype)


class WritesPastTheKeys(_StateFault):
    """Zeroes the element after K's last."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.k.is_contiguous():
            call.k.detach().as_strided((1,), (1,), call.k.storage_offset() + call.k.numel()).zero_()
        return out.to(call.dtype)


class LengthsNotCompared(_StateFault):
    """Cuts K and V to the shorter of the two."""

    def validate(self, call: Call) -> None:
        keys = min(call.keys, call.v.shape[2])
        call.k, call.v = call.k[:, :, :keys], call.v[:, :, :keys]
        super().validate(call)


class CrashesOnMisalignedKeys(_StateFault):
    """Ends the process when K is not aligned to 16 bytes."""

    def read(self, call: Call) -> None:
        if call.k.data_ptr() % 16:
            os.abort()
