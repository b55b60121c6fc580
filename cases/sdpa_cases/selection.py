"""Parses and tests conditions on a case, such as `kv_len=128..`, for `--where`, known issues and triggers.

A condition is on an axis (a parameter of the case) or on a fact (a derived property, such as `gqa`).
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from sdpa_cases.axes import AXES, SIZES, Axis
from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError, require, suggestion
from sdpa_cases.facts import FACTS
from sdpa_cases.layouts import parse_layout

CASE_AXES = {**AXES, "after": Axis("", "after")}  # An earlier call is written as its id.
LENGTH_PRODUCT = "q_len*kv_len"
SIZE_NAMES = dict(
    zip((*SIZES, LENGTH_PRODUCT), ("batch", "heads", "KV heads", "Lq", "Lk", "D", "Dv", "Lq * Lk"), strict=True)
)
_NAMES = {**CASE_AXES, LENGTH_PRODUCT: Axis(0, ""), **dict.fromkeys(FACTS, Axis(False, ""))}
_FILLS: dict[object, str] = {-math.inf: "-inf", -1e9: "-1e9", -1e4: "-1e4"}
_TYPE_NAMES: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
# These words stand for None and "", since TOML has no null and an empty argument is awkward in a shell.
_UNSET: dict[tuple[str, object], object] = {("scale", "default"): None, ("grads", "none"): "", ("after", "none"): None}


class Bounds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    min: float = -math.inf
    max: float = math.inf
    step: Annotated[int, msgspec.Meta(gt=0)] | None = None  # Only every step-th value matches, counted from `min`.

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, int | float) or not self.min <= value <= self.max:
            return False
        return self.step is None or (value - max(self.min, 0)) % self.step == 0


class Condition(NamedTuple):
    """Holds for the cases in which an axis or a fact has one of the allowed values."""

    name: str
    allowed: tuple[Any, ...] | Bounds
    modulus: int = 0  # If this is set, the condition is on the remainder of a size.

    def holds(self, case: Case) -> bool:
        if case.problem.function and self.name != "model":  # Nothing else is known of a user's own model.
            return False
        if self.name in FACTS:
            return FACTS[self.name](case) in self.allowed
        value = case.problem.q_len * case.problem.kv_len if self.name == LENGTH_PRODUCT else case.axis(self.name)
        return (value % self.modulus if self.modulus else value) in self.allowed

    @property
    def phrase(self) -> str:
        """The condition in words, such as "Lk > 128". A fact must be true, and a range must have an open end."""
        if self.name in FACTS:
            return FACTS[self.name].phrase
        name = SIZE_NAMES.get(self.name, self.name.replace("_", " ")) + (f" % {self.modulus}" if self.modulus else "")
        if not isinstance(self.allowed, Bounds):
            values = " or ".join(sorted(map(str, self.allowed)))
            return f"{name} = {values}" if self.name in SIZE_NAMES else f"{name} {values}"
        if self.modulus and self.allowed.min == 1:
            return f"{name} != 0"
        if self.allowed.max == math.inf:
            return f"{name} > {self.allowed.min - 1}"
        return f"{name} < {self.allowed.max + 1}"


def make_condition(name: str, allowed: Sequence[object] | Bounds, *, all_text: bool = False) -> Condition:
    """Returns the checked condition. Raises if no case can meet it, since it would silently match nothing."""
    row = _axis_named(name)
    if not isinstance(allowed, Bounds):
        require(allowed, f"{name} takes at least one value")
        return Condition(name, tuple(axis_value(name, value, all_text=all_text) for value in allowed))
    require(row.type in (int, float), f"{name} takes a list of values, since it is no number")
    require(allowed.min <= allowed.max, f"the min of {name} is above its max")
    return Condition(name, allowed)


def parse_condition(text: str) -> Condition:
    """Parses `NAME=a,b` or `NAME=low..high`. The name is an axis, a fact, or a remainder such as `kv_len%128`."""
    name, equals, values = (part.strip() for part in text.partition("="))
    if not equals:
        raise CaseError(f"a condition is AXIS=VALUES, such as dtype=fp16,bf16, kv_len=128.. or gqa=true, not {text!r}")
    if (remainder := re.fullmatch(r"(\w+) *% *([1-9][0-9]{0,8})", name)) and remainder[1] in SIZES:
        condition, modulus = parse_condition(f"{remainder[1]}={values}"), int(remainder[2])
        needed = condition.allowed.min if isinstance(condition.allowed, Bounds) else max(condition.allowed)
        require(needed < modulus, f"{name} is always below {modulus}, so it cannot be {values}")
        return condition._replace(modulus=modulus)
    if ".." not in values:
        return make_condition(name, [each.strip() for each in values.split(",")], all_text=True)
    ends = zip(("min", "max"), values.split("..", 1), strict=True)
    limits = {end: axis_value(name, limit, all_text=True) for end, limit in ends if limit}
    if not limits or not all(isinstance(limit, int | float) for limit in limits.values()):
        raise CaseError(f"a range is LOW..HIGH, LOW.. or ..HIGH on an axis of numbers, not {text!r}")
    return make_condition(name, Bounds(**limits))


def parse_where(text: str) -> list[Condition]:
    """Parses conditions that are joined by `and`."""
    return [parse_condition(part) for part in re.split(r"\s+and\s+", text)]


def matching(cases: Iterable[Case], where: Sequence[str]) -> list[Case]:
    """Returns the cases that meet all of these conditions."""
    conditions = [condition for text in where for condition in parse_where(text)]
    return [case for case in cases if all(condition.holds(case) for condition in conditions)]


def axis_value(axis: str, given: object, *, all_text: bool = False) -> Any:
    """Returns `given` as a checked value of the axis. With `all_text`, as on the command line, booleans are text."""
    row = _axis_named(axis)
    if isinstance(given, str) and (axis, given) in _UNSET:
        return _UNSET[axis, given]
    if axis == "mask_fill" and isinstance(given, int | float):
        given = _FILLS.get(given, given)
    if axis == "offset" and type(given) is int:
        given = str(given)
    if axis.endswith("_layout"):
        parse_layout(axis.removesuffix("_layout"), given)
    elif row.type is str or (row.type is bool and not all_text):
        given = row.checked(axis, given)
    try:
        value: Any = msgspec.convert(given, row.type, strict=False)
    except msgspec.ValidationError:
        words = "".join(f', or "{word}"' for name, word in _UNSET if name == axis)
        raise CaseError(f"{axis} takes {_TYPE_NAMES[row.type]}{words}, not {given!r}") from None
    return Case.from_id(value) if axis == "after" else value


def _axis_named(name: str) -> Axis:
    if name not in _NAMES:
        choices = f"{', '.join(CASE_AXES)}, or a fact of docs/reference.md"
        raise CaseError(f"unknown axis {name!r}; choose from {choices}{suggestion(name, _NAMES)}")
    return _NAMES[name]
