"""Plants faults in dropout's rate, scale and randomness."""

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Tiled


class _DropoutFault(Tiled):
    """The faults of this family lie in dropout's rate, scale and randomness."""

    family = "dropout"


class RateTooLow(_DropoutFault):
    """Drops nine tenths as many weights as it should."""

    def keep(self, call: Call) -> Tensor:
        kept = torch.rand(call.score_shape, device=call.q.device) >= 0.9 * call.dropout
        return kept.to(call.work) / (1 - call.dropout)


class NotRescaled(_DropoutFault):
    """Does not divide the kept weights by 1 - p."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call).sign()


class SameForEveryHead(_DropoutFault):
    """Leaves the head out of the random offset."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call)[:, :1].expand(call.score_shape)


class RepeatsInEachTile(_DropoutFault):
    """Starts each tile of 64 rows at the same random offset."""

    def keep(self, call: Call) -> Tensor:
        return super().keep(call)[:, :, torch.arange(call.rows) % 64]


class NeverAdvances(_DropoutFault):
    """Does not advance the generator, so every call drops the same weights."""

    def keep(self, call: Call) -> Tensor:
        generator = torch.Generator(call.q.device).manual_seed(torch.initial_seed())
        kept = torch.rand(call.score_shape, generator=generator, device=call.q.device) >= call.dropout
        return kept.to(call.work) / (1 - call.dropout)


class BackwardDrawsAgain(_DropoutFault):
    """Draws a new kept set in the backward."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        if call.dropout:
            call.saved["keep"] = self.keep(call)
        return super().backward(call, grad_out)
