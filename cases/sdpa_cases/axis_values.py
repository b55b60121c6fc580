"""An axis's values as people write them in files and on the command line."""

import math
from typing import Any

import msgspec

from sdpa_cases.case import AXES, Case, check_choice
from sdpa_cases.errors import CaseError, as_flag, require_choice
from sdpa_cases.problem import DTYPE_AXES, dtype_name
from sdpa_cases.rules import require_letters, require_mask_shape

_FILLS: dict[object, str] = {-math.inf: "-inf", -1e9: "-1e9", -1e4: "-1e4"}
_TYPES: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
# TOML has no null, and a shell makes an empty word awkward.
_WORDS: dict[tuple[str, object], object] = {("scale", "default"): None, ("grads", "none"): "", ("after", "none"): None}


def axis_value(axis: str, given: object, *, all_text: bool = False) -> Any:
    """A file has true and false of its own. On the command line everything is text, which `all_text` says."""
    require_choice("axis", axis, AXES)
    if isinstance(AXES[axis], bool) and not all_text:
        return as_flag(axis, given)
    given = dtype_name(given) if axis in DTYPE_AXES else given
    if isinstance(given, str) and (axis, given) in _WORDS:
        return _WORDS[axis, given]
    if axis == "mask_fill" and isinstance(given, int | float):
        given = _FILLS.get(given, given)
    given = str(given) if axis == "offset" and type(given) is int else given
    check_choice(axis, given)
    if axis == "mask_shape":
        require_mask_shape(given)
    elif axis == "grads" or axis.endswith("_repeats"):
        require_letters(axis, given, "qkvm" if axis == "grads" else "bhld")
    wanted = {"scale": float, "after": str}.get(axis, type(AXES[axis]))
    try:
        value: Any = msgspec.convert(given, wanted, strict=False)
    except msgspec.ValidationError:
        words = "".join(f', or "{word}"' for name, word in _WORDS if name == axis)
        raise CaseError(f"{axis} takes {_TYPES[wanted]}{words}, not {given!r}") from None
    return Case.from_id(value) if axis == "after" else value
