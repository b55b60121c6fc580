"""Lists the built-in backends, and loads a backend or a guard (a workaround that wraps SDPA) by its name."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F

from sdpa_cases.errors import suggestion
from sdpa_harness import guards
from sdpa_harness.backends import Backend, process_state, torch_kernels
from sdpa_harness.backends.declarations import declared_support
from sdpa_harness.backends.packed import PackedBackend
from sdpa_harness.backends.user import UserBackend
from sdpa_harness.errors import UsageError, one_line, require_name, users_frames
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.origins import EVERY_BACKEND, REGISTRIES, origin_of
from sdpa_harness.targets import Target

_ORIGINAL_SDPA = F.scaled_dot_product_attention
_sdpa_history = [_ORIGINAL_SDPA]  # Each replacement that a user's module installs is appended.


def _library(name: str) -> Any:
    """Imports a subpackage of `libraries`. Each defines BACKENDS, or a REGISTRY that creates backends on demand."""
    return importlib.import_module(f"sdpa_harness.libraries.{name}")


BUILT_IN: dict[str, Backend] = {backend.name: backend for backend in torch_kernels.BACKENDS}
for _folder in pkgutil.iter_modules(importlib.import_module("sdpa_harness.libraries").__path__):
    if _folder.ispkg:
        BUILT_IN |= {backend.name: backend for backend in getattr(_library(_folder.name), "BACKENDS", [])}


def known_names(backends: Iterable[str]) -> list[str]:
    """Returns the built-in names, plus all names in any library registry that one of `backends` belongs to."""
    libraries = dict.fromkeys(origin_of(name).registry for name in backends)
    return [*BUILT_IN, *(name for library in libraries if library for name in _library(library).REGISTRY.names())]


def backends_for_suite(suite: str) -> dict[str, Backend]:
    """Returns the backends that run on a suite when the user names none."""
    if suite == EVERY_BACKEND:
        registries = [_library(library).REGISTRY for library in REGISTRIES]
        return BUILT_IN | {name: registry.backend(name) for registry in registries for name in registry.names()}
    own = {name: backend for name, backend in BUILT_IN.items() if suite in backend.suites}
    return own or {name: backend for name, backend in BUILT_IN.items() if backend.runs_by_default}


@functools.lru_cache(maxsize=256)
def load_backend(target: Target) -> Backend:
    if target.name in BUILT_IN:
        return BUILT_IN[target.name]
    if library := origin_of(target.name).registry:
        return _library(library).REGISTRY.backend(target.name)  # type: ignore[no-any-return]
    require_name("backend", target.name, [*BUILT_IN, *(f"{library}-NAME" for library in REGISTRIES)])
    function = _load_callable("backend", target)
    support = declared_support(function, dict(target.declaration))
    return PackedBackend.of(function, support) if support.packed else UserBackend(function, support)


@functools.lru_cache(maxsize=64)
def load_guard(target: Target) -> Guard:
    if target.name in guards.BUILT_IN:
        return guards.BUILT_IN[target.name]
    if "+" in target.name and not target.pickled:
        return guards.compose(*(load_guard(Target(part)) for part in target.name.split("+")))
    require_name("guard", target.name, guards.BUILT_IN)
    guard = _load_callable("guard", target)
    rule = f"the guard {target.name} must take an attention function and return one"
    hint = "; a function that takes a model is a --patch"
    try:
        guarded = guard(lambda *args, **kwargs: None)
    except Exception as error:
        raise UsageError(f"{rule}, but raised {one_line(error)}{hint}") from None
    if not callable(guarded):
        raise UsageError(f"{rule}, but returned {type(guarded).__name__}{hint}")
    return guard


def select_sdpa_for(backend: Target) -> None:
    """Sets F.scaled_dot_product_attention. If a user's module replaced it, only user backends see the replacement."""
    F.scaled_dot_product_attention = _sdpa_history[-1] if origin_of(backend.name).is_users_code else _ORIGINAL_SDPA


@functools.lru_cache(maxsize=256)
def resolve_callable(role: str, target: Target) -> Callable[..., Any]:
    """Imports a user's function, with whatever its import does to the process."""
    if not origin_of(target.name).is_users_code:
        raise UsageError(f"a {role} is named as module:function, not {target.name!r}")
    try:
        if target.pickled:  # The pickle comes from the parent process, never from a file.
            sys.meta_path.append(_ModuleFiles(dict(target.module_files)))
            found: Callable[..., Any] = pickle.loads(target.pickled)
        else:
            found = pkgutil.resolve_name(target.name)
    except (Exception, SystemExit) as error:
        message = f"cannot load the {role} {target.name}: {one_line(error)}{_hint(target, error)}"
        raise UsageError("\n".join([message, *users_frames(error)])) from None
    if not callable(found):
        raise UsageError(f"the {role} {target.name} is {type(found).__name__}, which cannot be called")
    return found


def _load_callable(role: str, target: Target) -> Callable[..., Any]:
    before = process_state.read()
    found = resolve_callable(role, target)
    if F.scaled_dot_product_attention is not before[process_state.REPLACED_SDPA]:
        _sdpa_history.append(F.scaled_dot_product_attention)
    changes = [each for each in process_state.changes_since(before) if each not in process_state.HARMLESS_ON_IMPORT]
    if changes:
        raise UsageError(f"importing the {role} {target.name} {' and '.join(changes)}, which would affect every check")
    return found


def _hint(target: Target, error: BaseException) -> str:
    module, attribute, *_ = origin_of(target.name)
    if isinstance(error, AttributeError) and module in sys.modules:
        members = vars(sys.modules[module]).items()
        own = [name for name, member in members if callable(member) and getattr(member, "__module__", None) == module]
        return f"; choose from {', '.join(own)}{suggestion(attribute, own)}" if own else ""
    if "/" in module or module.endswith(".py"):
        return "; name a module as in an import, such as kernels.flash:attention"
    if isinstance(error, ModuleNotFoundError) and error.name and f"{module}.".startswith(f"{error.name}."):
        package = error.name.rpartition(".")[0]
        siblings = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", None))
        return suggestion(error.name.rpartition(".")[2], [each.name for each in siblings])
    return ""


class _ModuleFiles(importlib.abc.MetaPathFinder):
    """Imports modules from the same files as the parent process did."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self._files:
            return None
        if file := self._files[fullname]:
            return importlib.util.spec_from_file_location(fullname, file)
        return importlib.machinery.ModuleSpec(fullname, None, is_package=True)
