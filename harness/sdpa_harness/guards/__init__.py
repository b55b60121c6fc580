"""Provides guards: workarounds for faulty kernels, which decorate a function like SDPA. They need only torch."""

from sdpa_harness.guards.built_in import *  # noqa: F403  Every built-in guard is exported.
from sdpa_harness.guards.built_in import BUILT_IN, compose
from sdpa_harness.guards.scope import GuardError, Handle, install, uninstall

__all__ = ["BUILT_IN", "GuardError", "Handle", "compose", "install", "uninstall"]
__all__ += [guard.__name__ for guard in BUILT_IN.values()]
