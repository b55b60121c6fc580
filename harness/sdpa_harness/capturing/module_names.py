"""Names the module that is making a call, from the stack and from what compiled code remembers of its source."""

import functools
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

MARK = "called by "  # Inductor's code gets a comment with this before each attention kernel.

_NOT_THE_PROGRAM = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))
_MODULE_CALLS = (nn.Module._call_impl.__code__, nn.Module._wrapped_call_impl.__code__)
_INDUCTORS_CODE = "torch._inductor.runtime.compile_tasks"
# These are left out of names, so that a layer has one name however its model is run.
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel")
_LINES_AFTER_MARK = 4


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def path_of(node: torch.fx.Node) -> str:
    """Returns Dynamo's spelling of the module from which a node stems, such as L['self'].layers.1.attn.

    A checkpoint wraps a kernel in a node that saves the random state. The nodes that take its results know the module.
    """
    results = (user for user in node.users if user.target is operator.getitem)
    stack = next(filter(None, (each.meta.get("nn_module_stack") for each in (node, *results))), None) or {}
    return next((str(path) for path, _ in reversed(stack.values())), "")


class Places:
    def __init__(self) -> None:
        # Names are cached, because checkpointing calls a layer again without its model on the stack.
        self._names: dict[int, str] = {}
        self._names_of_paths: dict[str, str] = {}

    def current(self, path: str | None = None) -> str:
        """Returns a name such as ModernBertModel.layers.1.attn, or a file and line if no module is running."""
        modules, line, stack = [], None, list(frames())
        for frame in stack:
            code = frame.f_code
            owner = frame.f_locals.get("self") if code in _MODULE_CALLS or code.co_name == "forward" else None
            if isinstance(owner, torch.fx.GraphModule):
                path = path or _path_in_graph(owner, frame)
            elif isinstance(owner, nn.Module):
                modules += [owner] if type(owner).__name__ not in _WRAPPERS else []
            elif frame.f_globals.get("__name__", "").startswith(_INDUCTORS_CODE):
                path = path or _marked_path(code.co_filename, frame.f_lineno)
            elif not line and not code.co_filename.startswith((*_NOT_THE_PROGRAM, "<eval_with_key>")):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
        if path and (steps := _steps(path)):
            if not (found := _modules_along(steps, stack)):
                return self._names_of_paths.get(path) or ".".join(steps)
            self._names_of_paths[path] = self._name([*found[::-1], *modules])
            return self._names_of_paths[path]
        return self._name(modules) if modules else line or "unknown"

    def _name(self, modules: list[nn.Module]) -> str:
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
            yield from _named(child, name if key == "_orig_mod" else f"{name}.{key}", (*above, id(module)))


def _path_in_graph(graph: torch.fx.GraphModule, frame: FrameType) -> str:
    """Each line of a graph's code assigns to the name of its node."""
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().partition(" ")[0].rstrip(":")
    return next((path_of(node) for node in graph.graph.nodes if node.name == name), "")


@functools.cache
def _marked_path(file: str, number: int) -> str:
    above = (linecache.getline(file, number - back) for back in range(1, _LINES_AFTER_MARK + 1))
    return next((line.partition(MARK)[2].strip() for line in above if MARK in line), "")


@functools.cache
def _steps(path: str) -> tuple[str, ...]:
    words = re.findall(r"[\w-]+", re.sub(r"\b[LG]\[|\bgetattr\(|\._modules\b|\bslice\(.*?\)", " ", path))
    return tuple(words)


def _modules_along(steps: tuple[str, ...], stack: list[FrameType]) -> list[nn.Module]:
    """Returns the modules that a path leads through, from the innermost frame in which it leads to one."""
    for frame in stack:
        code = frame.f_code
        is_local = steps[0] in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
        held = [(frame.f_locals if is_local else frame.f_globals).get(steps[0])]
        while held[-1] is not None and len(held) < len(steps):
            held.append(_child(held[-1], steps[len(held)]))
        if isinstance(held[-1], nn.Module):
            return [each for each in held if isinstance(each, nn.Module) and type(each).__name__ not in _WRAPPERS]
    return []


def _child(parent: Any, step: str) -> Any:
    if isinstance(parent, list | tuple):
        return parent[int(step)] if step.isdigit() and int(step) < len(parent) else None
    if isinstance(parent, dict):
        return parent.get(step)
    members = getattr(parent, "__dict__", {})
    return members.get("_modules", {}).get(step, members.get(step))
