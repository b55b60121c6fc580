"""Evaluates the part of GitHub's expression language that our workflows use."""

import json
import re

_TOKEN = re.compile(r"'[^']*'|&&|\|\||[=!]=|![\w.()-]+|[A-Za-z][\w.-]*\(?")
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")


def evaluate(expression, contexts):
    def look_up(path):
        first, *names = path.split(".")
        value = contexts[first]
        for name in names:
            value = (value or {}).get(name)
        return value

    def to_python(found):
        token = found[0]
        if token in ("&&", "||"):
            return {"&&": "and", "||": "or"}[token]
        if token[0] == "'" or token in ("==", "!=") or token.endswith("("):
            return token
        return f"(not {_TOKEN.sub(to_python, token[1:])})" if token[0] == "!" else f"look_up({token!r})"

    functions = {"look_up": look_up, "fromJSON": json.loads, "cancelled": lambda: False}
    return eval(_TOKEN.sub(to_python, expression.strip()), functions)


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
