"""Parses an axis's values as people write them in files and on the command line.

Chooses cases by their axes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from sdpa_cases.axes import AXES, Axis
from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError, require_choice
from sdpa_cases.kinds.dense import require_mask_shape
from sdpa_cases.operands.layouts import parse_layout

CASE_AXES = {**AXES, "after": Axis("", "after")}  # An earlier call is written as its id.
_FILLS: dict[object, str] = {-math.inf: "-inf", -1e9: "-1e9", -1e4: "-1e4"}
_TYPES: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
# TOML has no null, and a shell makes an empty word awkward.
_WORDS: dict[tuple[str, object], object] = {("scale", "default"): None, ("grads", "none"): "", ("after", "none"): None}


def axis_value(axis: str, given: object, *, all_text: bool = False) -> Any:
    """Returns `given` as a checked value of the axis. With `all_text`, as on the command line, booleans are text."""
    require_choice("axis", axis, CASE_AXES)
    row = CASE_AXES[axis]
    if isinstance(given, str) and (axis, given) in _WORDS:
        return _WORDS[axis, given]
    if axis == "mask_fill" and isinstance(given, int | float):
        given = _FILLS.get(given, given)
    given = str(given) if axis == "offset" and type(given) is int else given
    if axis == "mask_shape":
        require_mask_shape(given)
    elif axis.endswith("_layout"):
        parse_layout(axis.removesuffix("_layout"), given)
    elif row.type is str or (row.type is bool and not all_text):
        given = row.checked(axis, given)
    try:
        value: Any = msgspec.convert(given, row.type, strict=False)
    except msgspec.ValidationError:
        words = "".join(f', or "{word}"' for name, word in _WORDS if name == axis)
        raise CaseError(f"{axis} takes {_TYPES[row.type]}{words}, not {given!r}") from None
    return Case.from_id(value) if axis == "after" else value


def matching(cases: Iterable[Case], conditions: Sequence[str]) -> list[Case]:
    """Returns the cases that meet all conditions. Each condition is `axis=a,b` or `axis=low..high`."""
    tests = [_test(condition) for condition in conditions]
    return [case for case in cases if all(test(case.axes()) for test in tests)]


def _test(condition: str) -> Callable[[dict[str, Any]], bool]:
    axis, equals, text = (part.strip() for part in condition.partition("="))
    if not equals:
        raise CaseError(f"a condition is AXIS=VALUES, such as dtype=fp16,bf16 or kv_len=128..512, not {condition!r}")
    if ".." not in text:
        values = [axis_value(axis, each.strip(), all_text=True) for each in text.split(",")]
        return lambda axes: axes[axis] in values
    ends = text.split("..", 1)
    low, high = (
        axis_value(axis, end, all_text=True) if end else open_
        for end, open_ in zip(ends, (-math.inf, math.inf), strict=True)
    )
    if not any(ends) or not all(isinstance(end, int | float) for end in (low, high)) or low > high:
        raise CaseError(f"a range is LOW..HIGH, LOW.. or ..HIGH on an axis of numbers, not {condition!r}")
    return lambda axes: axes[axis] is not None and low <= axes[axis] <= high
