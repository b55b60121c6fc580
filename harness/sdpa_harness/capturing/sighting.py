"""Defines how a listener reports an attention call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import Tensor

from sdpa_harness.capturing.intercept import Call
from sdpa_harness.oracle.conventions import Conventions


@dataclass(frozen=True)
class Sighting:
    call: Call  # Its tensors are plain ones.
    kernel: str
    backend: str = ""  # This backend of ours replays the call, if it does not have the kernel's name.
    conventions: Conventions = field(default_factory=Conventions)
    # This adds what is costly to spell out, such as a mask. It raises CaseError if no SDPA call means the same.
    complete: Callable[[Call], Call] = lambda call: call
    again: Callable[[Call], Tensor] | None = None  # This runs the same kernel on other tensors.
    shows_weights: bool = False  # The listener will hand over which weights dropout kept.
    path: str | None = None  # Dynamo's spelling of the calling module, where compiled code has no frame for it.

    @property
    def form(self) -> Hashable:
        """All that decides a kernel's code path, short of the values."""
        tensors = self.call.tensors.values()
        layouts = [
            (each.shape, each.stride(), each.dtype, each.data_ptr() % 16, each.requires_grad) for each in tensors
        ]
        return (self.kernel, *layouts, *(each for each in self.call.options.items() if each[0] != "attn_mask"))
