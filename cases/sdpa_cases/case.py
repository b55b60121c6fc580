"""Defines a test case: a problem (one call's mathematics), its tensors' memory layouts, and any earlier calls.

A case's id lists its axes (parameters such as dtype and q_len), so the case can be rebuilt from the id. An id needs no
quoting in a shell, and `pytest -k` accepts it.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from sdpa_cases.axes import AXES, AXIS_CHOICES, DEFAULTS, MASK_DEFAULTS, SIZES, TENSORS
from sdpa_cases.errors import CaseError, require, require_choice
from sdpa_cases.kinds import UsersModelProblem, problem_of
from sdpa_cases.layouts import Layouts, Placement, layout_names, needed_overlap, place
from sdpa_cases.packed import check_request_sizes, resize_requests
from sdpa_cases.problem import Problem

if TYPE_CHECKING:
    import torch

    from sdpa_cases.tensors import Inputs

MAX_EARLIER_CALLS = 16
GRADIENT_AXES = ("autograd", "grad_out_layout", "grad_out_repeats", "grad_out_overlap")

_EXAMPLE_ID = "bf16-b2-h4-lq33-lk65-d16-mask:padding-mshape:b11k-grad:qkv-v:bshd"
_LAYOUT = "_layout"
_AFTER = "-after-"
USERS_MODEL = "model:"  # The id of a user's own model is this, and the name of its function.
_ALWAYS_IN_ID = ("dtype", "batch", "heads", "q_len", "kv_len", "head_dim")
_AXIS_OF_PREFIX = {row.prefix: name for name, row in AXES.items() if row.prefix}
_FLAGS = "|".join(row.prefix for row in AXES.values() if row.type is bool)
# Tensors (`data`) and masks (`pattern`) recorded from a real program fit only calls that keep these axes.
_FIXED_BY_DATA = (*SIZES, "dtype", "mask", *MASK_DEFAULTS, "broadcast", *(axis for axis in AXES if "_repeats" in axis))
_FIXED_BY_PATTERN = ("batch", "heads", "kv_heads", "q_len", "kv_len", "mask_shape")


@dataclass(frozen=True, repr=False)
class Case:
    """A problem and the layout of each of its tensors."""

    problem: Problem = field(default_factory=Problem)
    layouts: Layouts = field(default_factory=Layouts)
    after: Case | None = None  # This call is made first, to expose faults in what a kernel caches.

    def __post_init__(self) -> None:
        self.layouts.check(self.problem)

    @classmethod
    def of(cls, **axes: Any) -> Case:
        """Builds a case from axes: `Case.of(dtype="bf16", q_len=65, v_layout="packed_qkv")`."""
        after = axes.pop("after", None)
        for axis in axes:
            require_choice("axis", axis, DEFAULTS)
        layouts = {axis.removesuffix(_LAYOUT): axes.pop(axis) for axis in list(axes) if axis.endswith(_LAYOUT)}
        after = cls.from_id(after) if isinstance(after, str) else after
        problem = problem_of(**axes)
        for tensor, layout in layouts.items():
            if not problem.overlap(tensor) and (overlap := needed_overlap(problem, tensor, layout)):
                problem = replace(problem, **{f"{tensor}_overlap": overlap})  # type: ignore[arg-type]
        return cls(problem, Layouts(**layouts), after)

    @classmethod
    def from_id(cls, case_id: str) -> Case:
        try:
            if case_id.startswith(USERS_MODEL):
                return cls(UsersModelProblem(model=case_id.removeprefix(USERS_MODEL)))
            texts = case_id.split(_AFTER)
            require(len(texts) <= 1 + MAX_EARLIER_CALLS, f"a case may name at most {MAX_EARLIER_CALLS} earlier calls")
            case = cls.of(**_parse_id(texts.pop()))
            for text in reversed(texts):
                case = cls.of(**_parse_id(text), after=case)
            return case
        except CaseError as error:
            raise CaseError(f"bad case id {case_id[:200]!r}: {error}") from None

    @cached_property
    def id(self) -> str:
        if self.problem.function:
            return USERS_MODEL + self.problem.function
        return _format_id(self.axes()) + (_AFTER + self.after.id if self.after else "")

    def calls(self) -> list[Case]:
        """Returns the earlier calls in the order in which they are made, and then this one."""
        return [*self.after.calls(), self] if self.after else [self]

    def axes(self) -> dict[str, Any]:
        """Returns every axis with its value, so that `Case.of(**case.axes())` is the same case."""
        layouts = {tensor + _LAYOUT: name for tensor, name in vars(self.layouts).items()}
        return {**DEFAULTS, **vars(self.problem), **layouts, "after": self.after}

    def axis(self, name: str) -> Any:
        """Returns the value of one axis. An axis that belongs to another kind of problem has its default."""
        if name.endswith(_LAYOUT):
            return getattr(self.layouts, name.removesuffix(_LAYOUT))
        return self.after if name == "after" else self.problem.axis(name)

    def inputs(self, device: str | torch.device = "cpu") -> Inputs:
        """Returns fresh tensors on `device`, with exactly this case's strides, offsets and shared storage."""
        from sdpa_cases.tensors import filled_buffers, inputs_from_buffers

        placements = self.placements()
        return inputs_from_buffers(filled_buffers(self.problem, placements, device), self.problem, placements)

    def placements(self) -> dict[str, Placement]:
        """Returns each tensor's shape, strides and offset, as they would be in a call of rank 4."""
        return dict(_placements(self.problem, self.layouts))

    def call_placements(self) -> dict[str, Placement]:
        """Returns each tensor's shape, strides and offset, at the rank at which it is passed."""
        return {name: each.reshaped(self.problem.at_rank(each.shape)) for name, each in self.placements().items()}

    def __repr__(self) -> str:
        return f"Case.from_id({self.id!r})"


@lru_cache(maxsize=4)  # Callers ask about one case several times in a row.
def _placements(problem: Problem, layouts: Layouts) -> dict[str, Placement]:
    return {tensor: place(problem, tensor, getattr(layouts, tensor)) for tensor in problem.tensors}


def _format_id(axes: dict[str, Any]) -> str:
    implied = {**DEFAULTS, "kv_heads": axes["heads"], "v_dim": axes["head_dim"]}
    if axes["mask_type"] == "causal_bias":
        implied["mask_shape"] = axes["mask_shape"]
    for tensor in TENSORS:
        if _layout_sets_overlap(axes, tensor):
            implied[f"{tensor}_overlap"] = axes[f"{tensor}_overlap"]
    parts = []
    for name, row in AXES.items():
        if axes[name] != implied[name] or name in _ALWAYS_IN_ID:
            text = str(axes[name]).removesuffix(".0") if row.type is float else str(axes[name])
            parts.append(row.prefix if row.type is bool else row.prefix + text)
    return "-".join(parts)


def _layout_sets_overlap(axes: dict[str, Any], tensor: str) -> bool:
    return bool(axes[f"{tensor}_overlap"] == axes[f"{tensor}_layout"].partition("+")[0])


def _parse_id(text: str) -> dict[str, Any]:
    # A dash after a colon or before a digit is a minus sign.
    dtype, *parts = re.split(r"(?<!:)-(?!\d)", text.strip())
    axes = {"dtype": AXES["dtype"].checked("dtype", dtype)}
    for part in parts:
        axis, value = _parse_part(part)
        require(axis not in axes, f"{axis} is given twice")
        axes[axis] = value
    if missing := [f"{AXES[axis].prefix}N" for axis in _ALWAYS_IN_ID if axis not in axes]:
        raise CaseError(f"missing {', '.join(missing)}, as in {_EXAMPLE_ID}")
    check_request_sizes(axes)
    return axes


@lru_cache(maxsize=4096)
def _parse_part(part: str) -> tuple[str, Any]:
    """Parses `name:text`, `name123` or a flag."""
    match = re.fullmatch(rf"([a-z]+:)(.+)|(?!{_FLAGS})([a-z]+)([0-9]+)|({_FLAGS})()", part)
    prefix, text = [group for group in match.groups() if group is not None] if match else ("", "")
    if prefix not in _AXIS_OF_PREFIX:
        choices = (f"{row.prefix}N" if row.type is int else row.prefix for row in AXES.values() if row.prefix)
        raise CaseError(f"unknown part {part!r}; choose from {', '.join(choices)}")
    axis = _AXIS_OF_PREFIX[prefix]
    try:
        value = True if AXES[axis].type is bool else AXES[axis].type(text)
    except ValueError:
        raise CaseError(f"{axis} must be a number, not {text!r}") from None
    if value == 0 and axis in ("kv_heads", "v_dim"):
        raise CaseError(f"{axis} must be at least 1")
    return axis, value


def axis_choices(axis: str) -> tuple[str, ...]:
    """Returns the values of an axis that takes one of a few names, and an empty tuple for any other axis."""
    if axis.endswith(_LAYOUT):
        return layout_names(axis.removesuffix(_LAYOUT))
    return AXIS_CHOICES.get(axis, ())


def grid(**axes: Any) -> list[Case]:
    """Returns every combination of the axes given as lists: `grid(dtype=["fp16", "bf16"], q_len=[1, 65])`."""
    choices = {axis: value if isinstance(value, list | tuple | range) else [value] for axis, value in axes.items()}
    for axis, values in choices.items():
        require(values, f"no values given for {axis}")
    combinations = itertools.product(*choices.values())
    return list(dict.fromkeys(Case.of(**dict(zip(choices, values, strict=True))) for values in combinations))


def applicable_axes(axes: dict[str, Any]) -> dict[str, Any]:
    """Returns the axes without those that do not apply, such as the mask's shape when there is no mask."""
    absent: list[str] = []
    if axes.get("mask", "none") == "none":
        absent += [*MASK_DEFAULTS, "mask_layout", "mask_overlap"]
    if axes.get("mask") != "window":
        absent.append("window")
    if axes.get("mask_type", "bool") in ("bool", "causal_bias"):
        absent.append("mask_fill")
    if not axes.get("grads"):
        absent += GRADIENT_AXES
    return {axis: value for axis, value in axes.items() if axis not in absent or value == DEFAULTS[axis]}


def changed(case: Case, **changes: Any) -> Case | None:
    """Returns the changed case, or None if it is invalid. An axis that an earlier call shares changes there too."""
    old = case.axes()
    axes = _with_dependent_changes(old, changes)
    differing = {axis for axis in old if axes[axis] != old[axis]}
    if axes["data"] and (differing.intersection(_FIXED_BY_DATA) or (axes["grads"] and not old["grads"])):
        return None
    if axes["pattern"] and differing.intersection(_FIXED_BY_PATTERN):
        return None
    if case.after and "after" not in changes:
        shared = {axis: value for axis, value in changes.items() if case.after.axis(axis) == old[axis]}
        axes["after"] = changed(case.after, **shared)
        if axes["after"] is None:
            return None
    try:
        return Case.of(**applicable_axes(axes))
    except CaseError:
        return None


def _with_dependent_changes(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies the changes, and adjusts the axes that depend on the changed ones."""
    axes = old | changes
    if old["requests"] and "requests" not in changes:
        axes["requests"] = resize_requests(old["requests"], axes["batch"], axes["q_len"], axes["kv_len"])
    if not axes["block"]:
        axes.update(shuffled=False, far=0, cache="separate")
    if not axes["sinks"]:
        axes["grads"] = axes["grads"].replace("s", "")
    for size, default_from in (("kv_heads", "heads"), ("v_dim", "head_dim")):
        if size not in changes and old[size] == old[default_from]:
            axes[size] = axes[default_from]
    for tensor in TENSORS:
        if _layout_sets_overlap(old, tensor):
            axes[f"{tensor}_overlap"] = changes.get(f"{tensor}_overlap", "")  # `Case.of` sets it again if needed.
    if not axes["mask"].startswith("captured"):
        axes["pattern"] = ""
    if axes["mask"] == "none" or axes["mask_type"] in ("bool", "causal_bias"):
        axes["grads"] = axes["grads"].replace("m", "")
    if axes["mask"] == "none":
        axes.update(causal=changes.get("causal", axes["causal"] or axes["and_causal"]), and_causal=False, mask_keys=0)
    if axes["rotary"] == "none":
        axes.update(rotary_dim=0, position_ids=False)
    if old["mask_type"] == "causal_bias" and axes["mask"] not in ("lower", "lower_right"):
        axes["mask_type"] = "bool"
    return axes
