"""Names the module that is making a call, from the stack."""

import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_NOT_THE_PROGRAM = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))
_MODULE_CALL = nn.Module._call_impl.__code__


class Places:
    def __init__(self) -> None:
        # Names are cached, because checkpointing calls a layer again without its model on the stack.
        self._names: dict[int, str] = {}

    def current(self) -> str:
        """Returns a name such as ModernBertModel.layers.1.attn, or a file and line if no module is running."""
        modules, line = [], None
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            if code is _MODULE_CALL or code.co_name == "forward":
                modules += [owner] if isinstance(owner := frame.f_locals.get("self"), nn.Module) else []
            if not line and not code.co_filename.startswith(_NOT_THE_PROGRAM):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
            frame = frame.f_back
        if not modules:
            return line or "unknown"
        for outer in reversed(modules):
            if id(modules[0]) in self._names:
                break
            for name, module in _named(outer, type(outer).__name__):
                if id(module) not in self._names:
                    self._names[id(module)] = name
                    weakref.finalize(module, self._names.pop, id(module))
        return self._names[id(modules[0])]


def _named(module: nn.Module, name: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Yields what named_modules does, but also takes modules that cannot be hashed, such as dataclasses."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from _named(child, f"{name}.{key}", (*above, id(module)))
