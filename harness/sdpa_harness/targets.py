"""Names a backend, a guard or a model in a form that can be sent to a worker process. It loads without torch."""

import functools
import importlib
import io
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from sdpa_harness.errors import UsageError, one_line


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        # cloudpickle knows only plain modules, and some of torch's are subclasses.
        if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)


@dataclass(frozen=True)
class Target:
    """A backend or guard: a built-in name, `module:function`, or a callable that is pickled for the workers."""

    name: str
    pickled: bytes | None = field(default=None, repr=False)
    module_files: tuple[tuple[str, str | None], ...] = ()  # pytest imports tests from places that are not on sys.path.
    defined_at: str = ""  # The callable's name and line number, which are the same in every test that passes it.
    is_patch: bool = False  # It is a guard that takes a model, and not an attention function.
    declaration: tuple[tuple[str, Any], ...] = ()  # These keywords of `supports` are tried on top of the kernel's own.

    @classmethod
    def of(cls, given: str | Callable[..., Any], place: str = "") -> "Target":
        """`place` is appended to the name of a callable that cannot be imported, such as a lambda or a partial."""
        if isinstance(given, str):
            return cls(given)
        if not callable(given):
            raise UsageError(f"expected a name or a callable, not {given!r}")
        named: Any = given.func if isinstance(given, functools.partial) else given
        module = getattr(named, "__module__", None) or "builtins"
        name = f"{module}:{getattr(named, '__name__', type(named).__name__)}"
        try:
            _Pickler(pickled := io.BytesIO()).dump(given)
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to a worker process ({one_line(error)}); define it at the top of a module"
            ) from None
        packages = (module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1))
        files = tuple((package, getattr(sys.modules.get(package), "__file__", None)) for package in packages)
        importable = getattr(sys.modules.get(module), name.partition(":")[2], None) is given
        defined_at = f"{name}:{getattr(getattr(named, '__code__', None), 'co_firstlineno', '')}"
        return cls(name if importable else f"{name}@{place}".removesuffix("@"), pickled.getvalue(), files, defined_at)
