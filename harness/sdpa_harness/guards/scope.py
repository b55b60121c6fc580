"""Applies guards to the SDPA calls that one thread makes while one module runs."""

import sys
import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdpa_harness.guards.calls import Attention, Guard, GuardError
from sdpa_harness.guards.catalog import BUILT_IN, MEANT_FOR, could_act


class Installed(NamedTuple):
    guard: str | Guard  # A built-in guard is stored by its name.
    forced: bool


_SDPA = torch._C._nn.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward
# torch hands a mode the whole of that function, and hides what it calls. This copy does not ask for modes.
_open_multi_head = types.FunctionType(
    _MULTI_HEAD.__code__, {**vars(F), "has_torch_function": lambda _: False}, argdefs=_MULTI_HEAD.__defaults__
)


class _Guarding(TorchFunctionMode):
    def __init__(self, installed: tuple[Installed, ...]) -> None:
        super().__init__()
        self.installed, self._trains = installed, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._guarded(func, args[0] if args else kwargs["query"])(*args, **kwargs)
        if func is _MULTI_HEAD:
            with _Guarding(self.installed):
                return _open_multi_head(*args, **kwargs)
        # Under a mode, Dynamo cannot trace the method.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)

    def _guarded(self, attention: Attention, query: Tensor) -> Attention:
        if query.is_nested:
            return attention
        acting: list[str | Guard] = []
        for guard, forced in self.installed:
            meant = not isinstance(guard, str) or guard not in MEANT_FOR or MEANT_FOR[guard](query)
            if (forced or meant) and guard not in acting:
                acting.append(guard)
        if acting and self._trains and not torch.compiler.is_compiling():
            _refuse_inner_checkpoint()
        for guard in reversed(acting):
            attention = (BUILT_IN[guard] if isinstance(guard, str) else guard)(attention)
        return _with_sdpa_signature(attention)


def _refuse_inner_checkpoint() -> None:
    """Raise under a checkpoint inside the module, whose unguarded recomputation could give wrong gradients."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "guarded_forward":
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            raise GuardError("SDPA is checkpointed inside a guarded module; checkpoint the whole module instead")
        frame = frame.f_back


def _with_sdpa_signature(attention: Attention) -> Attention:
    """Accept Q, K and V by SDPA's keywords, since a user's guard may have names of its own for them."""
    return lambda query, key, value, *args, **kwargs: attention(query, key, value, *args, **kwargs)


def guarded_forward(module: nn.Module, installed: tuple[Installed, ...], /, *args: Any, **kwargs: Any) -> Any:
    installed = tuple(each for each in installed if each.forced or could_act(each.guard))
    # An attention module inside another must not apply a guard again.
    for mode in torch.overrides._get_current_function_mode_stack():
        if isinstance(mode, _Guarding):
            installed = tuple(each for each in installed if each not in mode.installed)
    if not installed:
        return type(module).forward(module, *args, **kwargs)
    with _Guarding(installed):
        return type(module).forward(module, *args, **kwargs)


if torch.__version__ < "2.6":  # Before 2.6, Dynamo cannot trace a mode and would compile the call unguarded.
    guarded_forward = torch._disable_dynamo(guarded_forward)  # type: ignore[attr-defined]
