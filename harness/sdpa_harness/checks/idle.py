"""Tells whether a user's guard (a workaround that wraps SDPA) has acted on a check's calls at all."""

from typing import Any

import torch
from torch import Tensor

from sdpa_harness.guards.built_in import Attention, Guard, options_by_name

_OFF_IF_0 = ("dropout_p", "is_causal", "enable_gqa")


class WatchedGuard:
    """A guard is idle while it passes each call on once and unchanged, and returns what comes back."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self.guards = guard, getattr(guard, "guards", [guard])
        self._calls = self._idle_calls = 0

    @property
    def is_idle(self) -> bool:
        return 0 < self._calls == self._idle_calls

    def __call__(self, attention: Attention) -> Attention:
        passed_on: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        outcomes: list[object] = []

        def spy(*args: Any, **kwargs: Any) -> Tensor:
            passed_on.append((args, kwargs))
            outcomes.append(out := attention(*args, **kwargs))
            return out

        guarded = self._guard(spy)

        def watched(*args: Any, **kwargs: Any) -> Tensor:
            out = None
            self._calls += 1
            try:
                out = guarded(*args, **kwargs)
                return self._watching_backward(out, outcomes[0]) if len(outcomes) == 1 else out
            finally:
                if len(passed_on) == 1 and _is_same_call(_call(args, kwargs), _call(*passed_on[0])):
                    self._idle_calls += _has_same_values(out, outcomes[0] if outcomes else None)
                passed_on.clear()
                outcomes.clear()

        return watched

    def _watching_backward(self, out: Any, kernels_out: Any) -> Any:
        """A guard may act on grad_out alone. Through an alias, our hook sees that before any hook of the guard."""
        if not (_are_alike(out, kernels_out) and out.grad_fn and kernels_out.grad_fn):
            return out
        given, position, out = list[Tensor](), kernels_out.output_nr, torch.ops.aten.alias(out)

        def before_kernel(gradients: tuple[Tensor | None, ...]) -> None:
            self._calls += 1
            self._idle_calls += bool(given) and _is_same_argument(given.pop(), gradients[position])

        out.register_hook(given.append)
        kernels_out.grad_fn.register_prehook(before_kernel)
        return out


def _call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments by name, without those that have SDPA's defaults."""
    named = dict(zip(("query", "key", "value"), args, strict=False)) | options_by_name(args[3:], kwargs)
    return {name: each for name, each in named.items() if each is not None and (name not in _OFF_IF_0 or each)}


def _is_same_call(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(_is_same_argument(one[name], other[name]) for name in one)


def _is_same_argument(one: Any, other: Any) -> bool:
    if one is other or not (isinstance(one, Tensor) or isinstance(other, Tensor)):
        return one is other or bool(one == other)
    # A guard that cuts a call into chunks passes on a view of the whole when there is only one.
    return _are_alike(one, other) and one.requires_grad == other.requires_grad and one.is_set_to(other)


def _has_same_values(one: Any, other: Any) -> bool:
    return one is other or (_are_alike(one, other) and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True))


def _are_alike(one: Any, other: Any) -> bool:
    are_plain = all(type(each) is Tensor and torch._C._has_storage(each) for each in (one, other))
    return are_plain and (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
