"""Names the module that is making a call, from the stack."""

import sys
import weakref
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_NOT_THE_PROGRAM = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))
_MODULE_CALL = nn.Module._call_impl.__code__


class Places:
    def __init__(self) -> None:
        # Kept, because checkpointing calls a layer again without its model on the stack.
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def current(self) -> str:
        """Such as ModernBertModel.layers.1.attn, or a file and line where no module is running."""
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
            if modules[0] in self._names:
                break
            for name, module in outer.named_modules(prefix=type(outer).__name__):
                self._names.setdefault(module, name)
        return self._names[modules[0]]
