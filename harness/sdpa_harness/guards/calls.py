"""Holds what all guards share: their type, and helpers for the arguments of the call that they wrap."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Attention = Callable[..., Tensor]
Guard = Callable[[Attention], Attention]

_OPTIONS = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


class GuardError(ValueError):
    """Guards cannot be installed, applied or removed as asked. The model is unchanged."""


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that follow Q, K and V, by their names."""
    return {**{_OPTIONS[position]: arg for position, arg in enumerate(args)}, **kwargs}


def is_causal_bias(mask: object) -> bool:
    return type(mask).__name__ == "CausalBias"  # Importing the class would take seconds.


def mask_with_data(options: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = options.get("attn_mask")
    return None if mask is None or is_causal_bias(mask) or mask.numel() == 0 else mask


class compose:
    """Combine several guards into one. The first sees the call first."""

    def __init__(self, *guards: Guard) -> None:
        self.guards = guards

    def __call__(self, attention: Attention) -> Attention:
        for guard in reversed(self.guards):
            attention = guard(attention)
        return attention
