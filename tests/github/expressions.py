"""Evaluates the part of GitHub's expression language that our workflows use."""

import functools
import json
import operator
import re

_TOKEN = re.compile(r"'[^']*'|&&|\|\||[=!]=|[!()]|[\w.-]+\(?")
_FUNCTIONS = {"(": lambda inner: inner, "fromJSON(": json.loads, "cancelled(": lambda _: False}
# These go from the loosest binding to the tightest.
_OPERATORS = [{"||": lambda a, b: a or b}, {"&&": lambda a, b: a and b}, {"==": operator.eq, "!=": operator.ne}]
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")


def evaluate(expression, contexts):
    tokens = _TOKEN.findall(expression)

    def operand():
        token = tokens.pop(0)
        if token == "!":
            return not operand()
        if token.endswith("("):
            inner = None if tokens[0] == ")" else binary(0)
            tokens.pop(0)
            return _FUNCTIONS[token](inner)
        if token[0] == "'":
            return token[1:-1]
        if token.isdecimal():
            return int(token)
        first, *names = token.split(".")
        return functools.reduce(lambda value, name: (value or {}).get(name), names, contexts[first])

    def binary(level):
        if level == len(_OPERATORS):
            return operand()
        value = binary(level + 1)
        while tokens and tokens[0] in _OPERATORS[level]:
            value = _OPERATORS[level][tokens.pop(0)](value, binary(level + 1))
        return value

    return binary(0)


def as_text(value):
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def expand(value, contexts):
    """Replaces the expressions in a value of a workflow. One that is the whole value keeps its type."""
    if isinstance(value, dict):
        return {key: expand(each, contexts) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if value.count("${{") == 1 and (whole := _EXPRESSION.fullmatch(value)):
        return evaluate(whole[1], contexts)
    return _EXPRESSION.sub(lambda found: as_text(evaluate(found[1], contexts)), value)


def should_run(condition, contexts, all_succeeded):
    if not all_succeeded and "cancelled()" not in (condition or ""):
        return False
    return not condition or bool(evaluate(condition.removeprefix("${{").removesuffix("}}"), contexts))
