"""Collects the built-in backends by name.

Turns the names of backends and guards into the things themselves.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F

from sdpa_harness import guards
from sdpa_harness.backends import families, process_state
from sdpa_harness.backends.base import Backend
from sdpa_harness.backends.families import registries
from sdpa_harness.backends.packed import PackedBackend, packed_support_of
from sdpa_harness.backends.user import UserBackend
from sdpa_harness.checks.check import Target
from sdpa_harness.errors import UsageError, one_line, require_name
from sdpa_harness.guards.calls import Guard
from sdpa_harness.results.backend_names import EVERY_BACKEND, REGISTRIES, registry_of

_ALL: list[Backend] = [
    backend
    for family in pkgutil.iter_modules(families.__path__)
    for backend in importlib.import_module(f"{families.__name__}.{family.name}").BACKENDS
]
BUILT_IN = {backend.name: backend for backend in sorted(_ALL, key=lambda backend: not backend.runs_by_default)}


def names_beside(backends: Iterable[str]) -> list[str]:
    """Returns the built-in names, and those of each library's registry that one of these backends comes from."""
    libraries = dict.fromkeys(filter(None, map(registry_of, backends)))
    return [*BUILT_IN, *(name for library in libraries for name in registries.names_in(library))]


def for_suite(suite: str) -> dict[str, Backend]:
    """Returns the backends that run on a suite when the user names none."""
    if suite == EVERY_BACKEND:
        return BUILT_IN | {
            name: registries.backend_of(library, name)
            for library in REGISTRIES
            for name in registries.names_in(library)
        }
    own = {name: backend for name, backend in BUILT_IN.items() if suite in backend.suites}
    return own or {name: backend for name, backend in BUILT_IN.items() if backend.runs_by_default}


_TORCHS_SDPA = F.scaled_dot_product_attention
_users_sdpa = [_TORCHS_SDPA]  # and then each replacement


@functools.lru_cache(maxsize=256)
def load_backend(target: Target) -> Backend:
    if target.name in BUILT_IN:
        return BUILT_IN[target.name]
    if library := registry_of(target.name):
        return registries.backend_of(library, target.name)
    require_name("backend", target.name, [*BUILT_IN, *(f"{library}-NAME" for library in REGISTRIES)])
    function = _load_callable("backend", target)
    return PackedBackend(function, declared) if (declared := packed_support_of(function)) else UserBackend(function)


@functools.lru_cache(maxsize=64)
def load_guard(target: Target) -> Guard:
    if target.name in guards.BUILT_IN:
        return guards.BUILT_IN[target.name]
    if "+" in target.name and not target.pickled:
        return guards.compose(*(load_guard(Target(part)) for part in target.name.split("+")))
    require_name("guard", target.name, [*guards.BUILT_IN, "none"])
    guard = _load_callable("guard", target)
    rule = f"the guard {target.name} must take an attention function and return one"
    try:
        guarded = guard(lambda *args, **kwargs: None)
    except Exception as error:
        raise UsageError(f"{rule}, but raised {one_line(error)}") from None
    if not callable(guarded):
        raise UsageError(f"{rule}, but returned {type(guarded).__name__}")
    return guard


def use_the_sdpa_of(backend: Target) -> None:
    """A user's module may replace F.scaled_dot_product_attention on import. Only the user's kernels get that."""
    is_ours = backend.name in BUILT_IN or registry_of(backend.name)
    F.scaled_dot_product_attention = _TORCHS_SDPA if is_ours else _users_sdpa[-1]


def _load_callable(role: str, target: Target) -> Callable[..., Any]:
    before = process_state.read()
    found = _imported(role, target)
    if F.scaled_dot_product_attention is not before[process_state.REPLACED_SDPA]:
        _users_sdpa.append(F.scaled_dot_product_attention)
    if changes := [
        each for each in process_state.changes_since(before) if each not in process_state.HARMLESS_ON_IMPORT
    ]:
        raise UsageError(f"importing the {role} {target.name} {' and '.join(changes)}, which would spoil every check")
    return found


def _imported(role: str, target: Target) -> Callable[..., Any]:
    try:
        if target.pickled:  # sent by the parent process, never read from a file
            sys.meta_path.append(_ModuleFiles(dict(target.module_files)))
            found: Callable[..., Any] = pickle.loads(target.pickled)
        else:
            found = pkgutil.resolve_name(target.name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load the {role} {target.name}: {one_line(error)}{_hint(target, error)}") from None
    if not callable(found):
        raise UsageError(f"the {role} {target.name} is {type(found).__name__}, which cannot be called")
    return found


def _hint(target: Target, error: BaseException) -> str:
    module = target.name.partition(":")[0]
    if isinstance(error, AttributeError) and module in sys.modules:
        members = vars(sys.modules[module]).items()
        own = [name for name, member in members if callable(member) and getattr(member, "__module__", None) == module]
        return f"; choose from {', '.join(own)}" if own else ""
    if "/" in module or module.endswith(".py"):
        return "; name a module as in an import, such as kernels.flash:attention"
    return ""


class _ModuleFiles(importlib.abc.MetaPathFinder):
    """Finds modules where the parent process had them."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self._files:
            return None
        if file := self._files[fullname]:
            return importlib.util.spec_from_file_location(fullname, file)
        return importlib.machinery.ModuleSpec(fullname, None, is_package=True)
