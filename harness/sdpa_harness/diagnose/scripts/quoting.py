"""Turns a real function into lines of a script, with some parameters filled in and its dead branches removed."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class Code(str):
    """An expression that goes into a script as it is."""

    def __repr__(self) -> str:
        return str(self)


def expression(formula: Function, **values: object) -> Code:
    """Returns the body of a lambda, which must be the only one that starts on its line."""
    node = _filled_in(formula, values)
    assert isinstance(node, ast.Lambda)
    return Code(ast.unparse(node.body))


def statements(function: Function, **values: object) -> list[str]:
    """Returns a function's body without its final return, and with its docstring as a comment."""
    node = _filled_in(function, values)
    assert isinstance(node, ast.FunctionDef)
    comment = ast.get_docstring(node)
    body = [each for each in node.body[bool(comment) :] if not isinstance(each, ast.Return)]
    lines = [line for each in body for line in ast.unparse(each).splitlines() if line]
    return [f"# {comment}", *lines] if comment else lines


def definition(function: Function, **values: object) -> list[str]:
    return [*ast.unparse(_filled_in(function, values)).splitlines(), ""]


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@functools.cache
def _functions_by_line(module: ModuleType) -> dict[int, ast.AST]:
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {node.lineno: node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)}


def _filled_in(function: Function, values: dict[str, object]) -> ast.AST:
    node = _functions_by_line(inspect.getmodule(function))[function.__code__.co_firstlineno]
    filled: ast.AST = _Filler(values).visit(copy.deepcopy(node))
    return filled


class _Filler(ast.NodeTransformer):
    def __init__(self, values: dict[str, object]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.parse(repr(self._values[node.id]), mode="eval").body if node.id in self._values else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)  # This drops the annotation, whose names a script lacks.

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        return ast.Constant(str(node.value.value)) if isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        if any(isinstance(each, ast.Name) for each in ast.walk(node.test)):
            return node
        return node.body if eval(ast.unparse(node.test)) else node.orelse  # The test holds nothing but literals.

    visit_IfExp = visit_If
