"""Names the nn.Module that is making a call, such as ModernBertModel.layers.1.attn.

Eager code has its modules on the Python stack. Compiled code has only a module path, which is Dynamo's expression
for reaching the module from a variable, such as L['self'].layers.1.attn.
"""

import functools
import inspect
import linecache
import operator
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

PATH_COMMENT = "called by "  # Inductor's code gets this comment, with a module path, before each attention kernel.
_LINES_AFTER_COMMENT = 4

_NOT_THE_PROGRAM = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<eval_with_key>")
_MODULE_CALL = nn.Module.__call__.__code__
_INDUCTORS_CODE = "torch._inductor.runtime.compile_tasks"
# These are left out of names, so that a layer has one name however its model is run.
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel")


def frames() -> Iterator[FrameType]:
    """Yields the callers' frames. A frame that held itself would keep all their tensors alive, so it is left out."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which would keep alive what the program deletes."""
    in_frame, code = frame.f_locals, frame.f_code
    variables = dict(in_frame)
    # The references are the frame's, ours and the argument. With more, the program or a debugger uses the copy.
    if type(in_frame) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(in_frame) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            in_frame.pop(name, None)
    return variables


def module_path_of(node: torch.fx.Node) -> str:
    # A checkpoint wraps a kernel in a node that saves the random state. Only the users of that node know the module.
    for each in (node, *(user for user in node.users if user.target is operator.getitem)):
        if stack := each.meta.get("nn_module_stack"):
            innermost_path, _ = list(stack.values())[-1]
            return str(innermost_path)
    return ""


class ModuleNames:
    def __init__(self) -> None:
        # Names are cached, because checkpointing calls a layer again without its model on the stack.
        self._by_id: dict[int, str] = {}
        self._by_path: dict[str, str] = {}

    def add(self, model: nn.Module) -> None:
        """Names the model's modules now. A module that has a name keeps it, even if a patch has wrapped its model."""
        self._name_all(model, type(model).__name__)

    def of(self, module: nn.Module) -> str | None:
        return self._by_id.get(id(module))

    def current(self, module_path: str | None = None) -> str:
        """Returns the name of the innermost running module, or a file and line if there is none."""
        modules, line, stack = [], None, list(frames())
        for frame in stack:
            code = frame.f_code
            owner = variables_of(frame).get("self") if code is _MODULE_CALL or code.co_name == "forward" else None
            if isinstance(owner, torch.fx.GraphModule):
                module_path = module_path or _path_in_graph(owner, frame)
            elif isinstance(owner, nn.Module):
                if type(owner).__name__ not in _WRAPPERS:
                    modules.append(owner)
            elif frame.f_globals.get("__name__", "").startswith(_INDUCTORS_CODE):
                module_path = module_path or _path_in_comment(code.co_filename, frame.f_lineno)
            elif not line and not code.co_filename.startswith(_NOT_THE_PROGRAM):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
        if module_path and (steps := _split_path(module_path)):
            if found := _modules_along(steps, stack):
                self._by_path[module_path] = self._name([*reversed(found), *modules])
            return self._by_path.get(module_path) or ".".join(steps)
        if modules:
            return self._name(modules)
        return line or "unknown"

    def _name(self, modules: list[nn.Module]) -> str:
        """Names the first of these modules by its path in the outermost of them that contains it."""
        for outer in reversed(modules):
            if id(modules[0]) not in self._by_id:
                self._name_all(outer, type(outer).__name__)
        return self._by_id[id(modules[0])]

    def _name_all(self, module: nn.Module, name: str, parents: tuple[int, ...] = ()) -> None:
        # named_modules would fail on modules that cannot be hashed, such as dataclasses.
        if id(module) not in self._by_id:
            self._by_id[id(module)] = name
            weakref.finalize(module, self._by_id.pop, id(module))
        for key, child in module._modules.items():
            if child is not None and id(child) not in parents:
                self._name_all(child, name if key == "_orig_mod" else f"{name}.{key}", (*parents, id(module)))


def _path_in_graph(graph: torch.fx.GraphModule, frame: FrameType) -> str:
    # Each line of a graph's code assigns to the name of its node.
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().partition(" ")[0].rstrip(":")
    return next((module_path_of(node) for node in graph.graph.nodes if node.name == name), "")


@functools.cache
def _path_in_comment(file: str, line_number: int) -> str:
    above = (linecache.getline(file, line_number - back) for back in range(1, _LINES_AFTER_COMMENT + 1))
    return next((line.partition(PATH_COMMENT)[2].strip() for line in above if PATH_COMMENT in line), "")


@functools.cache
def _split_path(path: str) -> tuple[str, ...]:
    """Turns L['self'].layers.1 into ("self", "layers", "1")."""
    return tuple(re.findall(r"[\w-]+", re.sub(r"\b[LG]\[|\bgetattr\(|\._modules\b|\bslice\(.*?\)", " ", path)))


def _modules_along(steps: tuple[str, ...], stack: list[FrameType]) -> list[nn.Module]:
    """Returns the modules that a path leads through, from the innermost frame in which it leads to a module."""
    for frame in stack:
        code = frame.f_code
        is_local = steps[0] in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
        objects = [(variables_of(frame) if is_local else frame.f_globals).get(steps[0])]
        while objects[-1] is not None and len(objects) < len(steps):
            objects.append(_child(objects[-1], steps[len(objects)]))
        if isinstance(objects[-1], nn.Module):
            return [each for each in objects if isinstance(each, nn.Module) and type(each).__name__ not in _WRAPPERS]
    return []


def _child(parent: object, step: str) -> object:
    if isinstance(parent, list | tuple):
        return parent[int(step)] if step.isdigit() and int(step) < len(parent) else None
    if isinstance(parent, dict):
        return parent.get(step)
    members = getattr(parent, "__dict__", {})
    return members.get("_modules", {}).get(step, members.get(step))
