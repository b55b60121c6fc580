"""Parses an axis's values as people write them in files and on the command line."""

import math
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
