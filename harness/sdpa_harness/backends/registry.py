"""Collects the built-in backends by name."""

import importlib
import pkgutil

from sdpa_harness.backends import families
from sdpa_harness.backends.base import Backend

_ALL: list[Backend] = [
    backend
    for family in pkgutil.iter_modules(families.__path__)
    for backend in importlib.import_module(f"{families.__name__}.{family.name}").BACKENDS
]
BUILT_IN = {backend.name: backend for backend in sorted(_ALL, key=lambda backend: not backend.runs_by_default)}


def for_suite(suite: str) -> dict[str, Backend]:
    """Returns the backends that run on a suite when the user names none."""
    own = {name: backend for name, backend in BUILT_IN.items() if suite in backend.suites}
    return own or {name: backend for name, backend in BUILT_IN.items() if backend.runs_by_default}
