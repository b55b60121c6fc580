"""Plants faults (deliberate bugs) that involve memory, caches, torch's modes and the process.

Each public class is the correct kernel, `Tiled`, with one step replaced, and its docstring says how.
"""

import os
import weakref
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.diagnose.explain import restrided
from sdpa_harness.selftest.tiled import Call, Tiled


class _CachesByShape(Tiled):
    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._plans: dict[object, Any] = {}

    def cached(self, call: Call, now: Any, *key: object) -> Any:
        """Returns what was passed as `now` in the first call with these shapes and this key."""
        return self._plans.setdefault((call.q.shape, call.k.shape, call.v.shape, *key), now)


class PlanIgnoresStrides(_CachesByShape):
    """Caches V's strides by shape."""

    def read(self, call: Call) -> None:
        if (strides := self.cached(call, call.v.stride())) != call.v.stride():
            call.v = restrided(call.v, dict(enumerate(strides)))


class PlanIgnoresScale(_CachesByShape):
    """Caches the scale by shape."""

    def read(self, call: Call) -> None:
        call.scale = self.cached(call, call.scale)


class PlanIgnoresDtype(_CachesByShape):
    """Caches by shape and element size whether V is fp16 or bf16."""

    def read(self, call: Call) -> None:
        call.v = call.v.view(self.cached(call, call.dtype, call.v.element_size()))


class OutputBufferReused(_CachesByShape):
    """Returns the same buffer for every call of one shape."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        buffer: Tensor = self.cached(call, out.to(call.dtype), call.dtype)
        return buffer.copy_(out).detach()


class StatisticsSharedByCalls(_CachesByShape):
    """Keeps the rows' maxima for the backward in one workspace for each shape."""

    def forward(self, call: Call) -> Tensor:
        out = super().forward(call)
        call.saved["peak"] = self.cached(call, call.saved["peak"], call.dtype).copy_(call.saved["peak"])
        return out


class ForwardVaries(Tiled):
    """Walks the blocks in another order on every other call."""

    def read(self, call: Call) -> None:
        self.reverse = not self.reverse


class EmptyRowsUnwritten(Tiled):
    """Skips the store for rows with no visible key, into memory that happens to be zero."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        stale = torch.empty_like(out)
        return torch.where((out == 0).all(-1, keepdim=True), stale * 0, out).to(call.dtype)


class ScalesQueryInPlace(Tiled):
    """Leaves its scale in the caller's Q."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.q.is_contiguous() and not call.q.requires_grad:
            call.q.mul_(call.scale)
        return out.to(call.dtype)


class WritesPastTheKeys(Tiled):
    """Zeroes the element after K's last."""

    def store(self, call: Call, out: Tensor) -> Tensor:
        if call.k.is_contiguous():
            call.k.detach().as_strided((1,), (1,), call.k.storage_offset() + call.k.numel()).zero_()
        return out.to(call.dtype)


class LengthsNotCompared(Tiled):
    """Cuts K and V to the shorter of the two."""

    def validate(self, call: Call) -> None:
        keys = min(call.keys, call.v.shape[2])
        call.k, call.v = call.k[:, :, :keys], call.v[:, :, :keys]
        super().validate(call)


class CrashesOnMisalignedKeys(Tiled):
    """Ends the process when K is not aligned to 16 bytes."""

    def read(self, call: Call) -> None:
        if call.k.data_ptr() % 16:
            os.abort()


class GradientsInAWorkspace(_CachesByShape):
    """Returns dK in one workspace for each shape."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(call, grad_out)
        return gradients | {"k": self.cached(call, gradients["k"], call.dtype).copy_(gradients["k"]).detach()}


class _CachesByIdentity(Tiled):
    _last: tuple[weakref.ref[Tensor], Tensor] | None = None

    def first_seen(self, tensor: Tensor) -> Tensor:
        """Returns what the tensor held when it was first passed."""
        if not (self._last and self._last[0]() is tensor):
            self._last = weakref.ref(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return self._last[1]


class MaskCachedByIdentity(_CachesByIdentity):
    """Converts a mask once for each tensor object."""

    def read(self, call: Call) -> None:
        call.mask = None if call.mask is None else self.first_seen(call.mask)


class KeysCachedByIdentity(_CachesByIdentity):
    """Repacks K once for each tensor object, unless it holds NaN."""

    def read(self, call: Call) -> None:
        call.k = call.k if call.k.isnan().any() else self.first_seen(call.k)


class ScratchReadBeforeWritten(_CachesByShape):
    """Keeps its scores in scratch memory, and does not overwrite those that the mask hides."""

    def scores(self, call: Call, block: slice) -> Tensor:
        scores = super().scores(call, block)
        if call.mask is None:
            return scores
        scratch: Tensor = self.cached(call, torch.full_like(scores, -torch.inf), block.start, call.dtype)
        return torch.where(scores == -torch.inf, scratch, scores, out=scratch).clone()


class BackwardSpoilsWhatIsSaved(Tiled):
    """The backward uses the saved sums as its scratch memory."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(call, grad_out)
        call.saved["total"].reciprocal_()
        return gradients


class AutocastPathDropsTheScale(Tiled):
    """Under autocast, it calls itself again without the scale."""

    def read(self, call: Call) -> None:
        if torch.is_autocast_enabled(call.q.device.type):
            call.scale = 1.0


class InferenceModeDropsTheMask(Tiled):
    """Looks its mask up by a version counter, and takes it to be absent where there is none."""

    def read(self, call: Call) -> None:
        if call.mask is not None and call.mask.is_inference():
            call.mask = None


class BackwardVariesInStrictMode(Tiled):
    """Sums dQ in another order on every other call, and accepts strict deterministic mode."""

    _is_reversed = False

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        self.reverse = self._is_reversed = not self._is_reversed
        gradients = super().backward(call, grad_out)
        self.reverse = False
        return gradients


class SplitsFollowTheBatch(Tiled):
    """Declares batch invariance, and splits the keys only for a batch of one."""

    batch_invariant = True

    def read(self, call: Call) -> None:
        self.splits = 4 if len(call.q) == 1 else 1
