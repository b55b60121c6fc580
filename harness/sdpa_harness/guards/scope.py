"""Installs and removes guards (workarounds that wrap SDPA) on a model's attention modules.

A guarded module runs under a torch function mode. So the guards act on the SDPA calls that it makes, and on no other
module or thread. A pickled model refers to `guarded_forward` and `Installed` in this module, so these must not move.
"""

import contextlib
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

from sdpa_harness.guard_specs import BUILT_IN_SPECS
from sdpa_harness.guards.built_in import BUILT_IN, Attention, Guard, is_enabled

_ATTENTION_CLASS = re.compile("attention|attn", re.IGNORECASE)
# The last two have fast paths that never call their attention module.
_TORCH_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_SDPA = torch._C._nn.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward
# A mode sees multi_head_attention_forward as one call. This copy skips that dispatch, so the mode sees the SDPA inside.
_multi_head_without_dispatch = types.FunctionType(
    _MULTI_HEAD.__code__, {**vars(F), "has_torch_function": lambda _: False}, argdefs=_MULTI_HEAD.__defaults__
)


class GuardError(ValueError):
    """Guards cannot be installed, applied or removed as asked. The model is unchanged."""


class Installed(NamedTuple):
    guard: str | Guard  # A built-in guard is stored by its name.
    forced: bool


class Handle(contextlib.AbstractContextManager["Handle"]):
    """Removes what one call of `install` added, also at the end of a `with` block."""

    def __init__(self, added: dict[str, tuple[nn.Module, list[Installed]]]) -> None:
        self._added = added

    @property
    def modules(self) -> list[str]:
        """The names of the modules that the guards were installed on."""
        return list(self._added)

    def remove(self) -> None:
        changed = {name: (module, added) for name, (module, added) in self._added.items() if added}
        present = {name: _installed_on(name, module) for name, (module, _) in changed.items()}
        for name, (module, added) in changed.items():
            _set_guards(module, [each for each in present[name] if each not in added])
        self._added = {}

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
    if modules is None:
        chosen = {name: module for name, module in model.named_modules() if _calls_attention(module)}
    else:
        classes = (modules,) if isinstance(modules, type) else tuple(modules)
        if not all(isinstance(each, type) for each in classes):
            raise GuardError(f"`modules` takes classes, not {modules!r}")
        chosen = {name: module for name, module in model.named_modules() if isinstance(module, classes)}
    if not chosen:
        raise GuardError(f"{type(model).__name__} has no attention module to guard; name its classes with `modules`")
    present = {name: _installed_on(name, module) for name, module in chosen.items()}
    added = {name: (module, [each for each in wanted if each not in present[name]]) for name, module in chosen.items()}
    for name, (module, new) in added.items():
        if new:
            _set_guards(module, [*present[name], *new])
    return Handle(added)


def uninstall(model: nn.Module) -> None:
    """Remove all guards, for a model that has no handle: a copy, or one that was unpickled."""
    for module in model.modules():
        if _is_guarded(vars(module).get("forward")):
            _set_guards(module, [])


def _parts(guard: str | Guard) -> list[str | Guard]:
    if callable(guard):
        return [name for name, built_in in BUILT_IN.items() if built_in is guard] or [guard]
    if not isinstance(guard, str) or not set(guard.split("+")) <= BUILT_IN.keys():
        raise GuardError(f"unknown guard {guard!r}; choose from {', '.join(BUILT_IN)}, or pass a decorator")
    return list(guard.split("+"))


def _calls_attention(module: nn.Module) -> bool:
    """Returns whether to guard the module. Of nested modules named like attention, only the innermost count."""
    named = [each for each in module.modules() if _ATTENTION_CLASS.search(type(each).__name__)]
    # diffusers' processors can be modules, which their owner calls without `forward`.
    named = [each for each in named if type(each).forward is not nn.Module.forward]
    return named == [module] or isinstance(module, _TORCH_MODULES) or _mentions_sdpa(type(module))


def _mentions_sdpa(kind: type[nn.Module]) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member))
    codes = (getattr(inspect.unwrap(member), "__code__", member.__code__) for member in members)
    return any("scaled_dot_product_attention" in code.co_names for code in codes)


def _is_guarded(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is guarded_forward


def _installed_on(name: str, module: nn.Module) -> tuple[Installed, ...]:
    forward: Any = vars(module).get("forward")
    if _is_guarded(forward):
        return tuple(forward.args[1])
    # A patch that was undone often leaves the module's own method behind.
    if forward is None or forward == type(module).forward.__get__(module):
        return ()
    patch = getattr(forward, "func", forward)
    raise GuardError(
        f"something else has replaced the forward of {name or 'the model'} ({type(module).__name__})"
        f" with {getattr(patch, '__qualname__', type(patch).__name__)}; remove that patch first"
    )


def _set_guards(module: nn.Module, installed: list[Installed]) -> None:
    if installed:
        # Unlike a closure, a partial can be pickled, and follows its module into a deep copy.
        module.forward = functools.partial(guarded_forward, module, tuple(installed))
    else:
        vars(module).pop("forward", None)


def can_act(installed: Installed, query: Tensor | None = None) -> bool:
    """Returns whether a guard acts on a call with this query. With no query, whether it can in this torch build."""
    spec = BUILT_IN_SPECS[installed.guard] if isinstance(installed.guard, str) else None
    if installed.forced or spec is None or spec.acts_everywhere or spec.meant_for is None:
        return True
    kernel, is_rocm = spec.meant_for, spec.meant_for.family == "rocm"
    if not (torch.version.hip if is_rocm else hasattr(torch, kernel.family)):
        return False
    if query is None:
        return True
    is_on_device = query.device.type == ("cuda" if is_rocm else kernel.family)
    return is_on_device and (kernel.name is None or is_enabled(kernel.name))


class _GuardMode(TorchFunctionMode):
    def __init__(self, installed: tuple[Installed, ...]) -> None:
        super().__init__()
        self.installed, self._grad_enabled = installed, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._guarded(func, args[0] if args else kwargs["query"])(*args, **kwargs)
        if func is _MULTI_HEAD:
            with _GuardMode(self.installed):
                return _multi_head_without_dispatch(*args, **kwargs)
        if func is Tensor.unflatten:  # Under a mode, Dynamo cannot trace the method.
            func = torch.unflatten
        return func(*args, **kwargs)

    def _guarded(self, attention: Attention, query: Tensor) -> Attention:
        if query.is_nested:
            return attention
        acting: list[str | Guard] = []
        for each in self.installed:
            if can_act(each, query) and each.guard not in acting:
                acting.append(each.guard)
        if acting and self._grad_enabled and not torch.compiler.is_compiling():
            _refuse_inner_checkpoint()
        for guard in reversed(acting):
            attention = (BUILT_IN[guard] if isinstance(guard, str) else guard)(attention)
        # The caller may pass Q, K and V by SDPA's keywords, and a user's guard may have other names for them.
        return lambda query, key, value, *args, **kwargs: attention(query, key, value, *args, **kwargs)


def _refuse_inner_checkpoint() -> None:
    """Raises under a checkpoint inside the module, whose unguarded recomputation could give wrong gradients."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "guarded_forward":
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            raise GuardError("SDPA is checkpointed inside a guarded module; checkpoint the whole module instead")
        frame = frame.f_back


def guarded_forward(module: nn.Module, installed: tuple[Installed, ...], /, *args: Any, **kwargs: Any) -> Any:
    installed = tuple(each for each in installed if can_act(each))
    # An attention module inside another must not apply a guard again.
    for mode in torch.overrides._get_current_function_mode_stack():
        if isinstance(mode, _GuardMode):
            installed = tuple(each for each in installed if each not in mode.installed)
    if not installed:  # Without a mode, the module keeps torch's fast paths.
        return type(module).forward(module, *args, **kwargs)
    with _GuardMode(installed):
        return type(module).forward(module, *args, **kwargs)


if torch.__version__ < "2.6":  # Before 2.6, Dynamo cannot trace a mode and would compile the call unguarded.
    guarded_forward = torch._disable_dynamo(guarded_forward)  # type: ignore[attr-defined]
