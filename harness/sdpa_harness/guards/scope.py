"""Applies guards to the SDPA calls that one thread makes while one module runs.

Puts guards on a model's attention modules, and takes them off.
"""

import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdpa_harness.guards.built_in import Attention, Guard, GuardError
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


_ATTENTION_CLASS = re.compile("attention|attn", re.IGNORECASE)
# The last two have fast paths that never call their attention module.
_TORCH_OWN = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Handle:
    """Removes what one call of `install` added, also at the end of a `with` block."""

    def __init__(self, added: dict[str, tuple[nn.Module, list[Installed]]]) -> None:
        self._added = added

    @property
    def modules(self) -> list[str]:
        """The names of the modules that it covers."""
        return list(self._added)

    def remove(self) -> None:
        changed = {name: entry for name, entry in self._added.items() if entry[1]}
        present = {name: _installed_on(name, module) for name, (module, _) in changed.items()}
        for name, (module, added) in changed.items():
            _set(module, [each for each in present[name] if each not in added])
        self._added = {}

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def install(
    model: nn.Module, *guards: str | Guard, force: bool = False, modules: Iterable[type[nn.Module]] | None = None
) -> Handle:
    """Apply guards to the SDPA calls of this model's attention modules, and to no other call.

    Args:
        model: any module.
        guards: built-in guards or their names, or decorators of your own. The first sees a call first.
        force: let `contiguous-qkv` and `expand-mask` act on every platform.
        modules: the classes that call SDPA, where their names and their code do not show it.
    """
    if not isinstance(model, nn.Module):
        raise GuardError(f"expected a torch.nn.Module, not {type(model).__name__}; of a pipeline, pass its model")
    if not guards:
        raise GuardError(f"name at least one guard; choose from {', '.join(BUILT_IN)}")
    wanted = list(dict.fromkeys(Installed(part, force) for guard in guards for part in _parts(guard)))
    classes = None if modules is None else (modules,) if isinstance(modules, type) else tuple(modules)
    if not all(isinstance(each, type) for each in classes or ()):
        raise GuardError(f"`modules` takes classes, not {modules!r}")
    chosen = {
        name: module
        for name, module in model.named_modules()
        if (_calls_attention(module) if classes is None else isinstance(module, classes))
    }
    if not chosen:
        raise GuardError(f"{type(model).__name__} has no attention module to guard; name its classes with `modules`")
    present = {name: _installed_on(name, module) for name, module in chosen.items()}
    added = {name: (module, [each for each in wanted if each not in present[name]]) for name, module in chosen.items()}
    for name, (module, new) in added.items():
        if new:
            _set(module, [*present[name], *new])
    return Handle(added)


def uninstall(model: nn.Module) -> None:
    """Remove all guards, for a model that has no handle: a copy, or one that was unpickled."""
    for module in model.modules():
        if _is_ours(vars(module).get("forward")):
            _set(module, [])


def _parts(guard: str | Guard) -> list[str | Guard]:
    if callable(guard):
        return [next((name for name, built_in in BUILT_IN.items() if built_in is guard), guard)]
    if not isinstance(guard, str) or not set(guard.split("+")) <= BUILT_IN.keys():
        raise GuardError(f"unknown guard {guard!r}; choose from {', '.join(BUILT_IN)}, or pass a decorator")
    return list(guard.split("+"))


def _calls_attention(module: nn.Module) -> bool:
    """Return whether to guard a module. Of those named for attention only the innermost count; the rest are blocks."""
    named = [each for each in module.modules() if _ATTENTION_CLASS.search(type(each).__name__)]
    # diffusers' processors can be modules, which their owner calls without `forward`.
    named = [each for each in named if type(each).forward is not nn.Module.forward]
    return named == [module] or isinstance(module, _TORCH_OWN) or _mentions_sdpa(type(module))


def _mentions_sdpa(kind: type[nn.Module]) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member))
    codes = (getattr(inspect.unwrap(member), "__code__", member.__code__) for member in members)
    return any("scaled_dot_product_attention" in code.co_names for code in codes)


def _is_ours(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is guarded_forward


def _installed_on(name: str, module: nn.Module) -> tuple[Installed, ...]:
    forward = vars(module).get("forward")
    if _is_ours(forward):
        installed: tuple[Installed, ...] = forward.args[1]  # type: ignore[union-attr]
        return installed
    # A patch that was undone often leaves the module's own method behind.
    if forward is None or forward == type(module).forward.__get__(module):
        return ()
    patch = getattr(forward, "func", forward)
    raise GuardError(
        f"something else has replaced the forward of {name or 'the model'} ({type(module).__name__})"
        f" with {getattr(patch, '__qualname__', type(patch).__name__)}; remove that patch first"
    )


def _set(module: nn.Module, installed: list[Installed]) -> None:
    if installed:
        # Unlike a closure, a partial can be pickled, and follows its module into a deep copy.
        module.forward = functools.partial(guarded_forward, module, tuple(installed))
    else:
        vars(module).pop("forward", None)
