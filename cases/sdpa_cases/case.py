"""Defines a case: a problem, the layout of each of its tensors, and any calls that come before it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from sdpa_cases.axes import DEFAULTS, NAMED_AXES
from sdpa_cases.errors import CaseError, require_choice
from sdpa_cases.ids import format_id, parse_id
from sdpa_cases.kinds import problem_of
from sdpa_cases.kinds.dense import DenseProblem
from sdpa_cases.operands.layouts import Layouts, element_bytes, layout_names, needed_overlap, place
from sdpa_cases.operands.placement import Placement
from sdpa_cases.problem import Problem

if TYPE_CHECKING:
    import torch

    from sdpa_cases.operands.tensors import Inputs

_LAYOUT = "_layout"
_AFTER = "-after-"
MAX_EARLIER_CALLS = 16


@dataclass(frozen=True, repr=False)
class Case:
    """A problem and the layout of each of its tensors."""

    problem: Problem = field(default_factory=DenseProblem)
    layouts: Layouts = field(default_factory=Layouts)
    after: Case | None = None  # This call is made first, to expose faults in what a kernel caches.

    def __post_init__(self) -> None:
        self.layouts.check(self.problem)

    @classmethod
    def of(cls, **axes: Any) -> Case:
        """Build a case from axes: `Case.of(dtype="bf16", q_len=65, v_layout="packed_qkv")`."""
        after = axes.pop("after", None)
        for axis in axes:
            require_choice("axis", axis, DEFAULTS)
        layouts = {axis.removesuffix(_LAYOUT): axes.pop(axis) for axis in list(axes) if axis.endswith(_LAYOUT)}
        after = cls.from_id(after) if isinstance(after, str) else after
        problem = problem_of(**axes)
        overlaps = {
            f"{tensor}_overlap": overlap
            for tensor, layout in layouts.items()
            if not problem.overlap(tensor) and (overlap := needed_overlap(problem, tensor, layout))
        }
        return cls(replace(problem, **overlaps) if overlaps else problem, Layouts(**layouts), after)  # type: ignore[arg-type]

    @classmethod
    def from_id(cls, case_id: str) -> Case:
        try:
            *later, first = case_id.split(_AFTER)
            if len(later) > MAX_EARLIER_CALLS:
                raise CaseError(f"a case may name at most {MAX_EARLIER_CALLS} earlier calls")
            case = cls.of(**parse_id(first))
            for text in reversed(later):
                case = cls.of(**parse_id(text), after=case)
            return case
        except CaseError as error:
            raise CaseError(f"bad case id {case_id[:200]!r}: {error}") from None

    @cached_property
    def id(self) -> str:
        return format_id(self.axes()) + (_AFTER + self.after.id if self.after else "")

    def calls(self) -> list[Case]:
        """Returns the earlier calls in the order in which they are made, and then this one."""
        return [*(self.after.calls() if self.after else ()), self]

    def axes(self) -> dict[str, Any]:
        """Returns every axis with its value, so that `Case.of(**case.axes())` is the same case."""
        layouts = {tensor + _LAYOUT: name for tensor, name in vars(self.layouts).items()}
        return {**DEFAULTS, **vars(self.problem), **layouts, "after": self.after}

    def axis(self, name: str) -> Any:
        if name.endswith(_LAYOUT):
            return getattr(self.layouts, name.removesuffix(_LAYOUT))
        return self.after if name == "after" else getattr(self.problem, name)

    def inputs(self, device: str | torch.device = "cpu") -> Inputs:
        """Returns fresh tensors on `device`, with exactly this case's strides, offsets and shared storage."""
        from sdpa_cases.operands.tensors import filled_buffers, inputs_in

        placements = self.placements()
        return inputs_in(filled_buffers(self.problem, placements, device), self.problem, placements)

    def placements(self) -> dict[str, Placement]:
        """Returns each tensor's shape, strides and offset, as they would be in a call of rank 4."""
        return dict(_placements(self.problem, self.layouts))

    def call_placements(self) -> dict[str, Placement]:
        """Returns each tensor's shape, strides and offset, at the rank at which it is passed."""
        return {name: each.reshaped(self.problem.at_rank(each.shape)) for name, each in self.placements().items()}

    @property
    def is_misaligned(self) -> bool:
        return any(map(self.misaligns, self.placements()))

    def misaligns(self, tensor: str) -> bool:
        """Whether its layout breaks the 16-byte alignment that GPU kernels assume and a contiguous one would have."""
        placement, size = self.placements()[tensor], element_bytes(self.problem, tensor)
        if not placement.shape[-1]:
            return False
        # torch itself pads a mask's rows, and rows whose length is not aligned.
        rows_count = tensor != "mask" and placement.strides[-1] == 1 and placement.shape[-1] * size % 16 == 0
        if not rows_count and getattr(self.layouts, tensor).startswith("packed"):
            return False
        outer = zip(placement.shape[:-1], placement.strides, strict=False)
        strides = [stride for length, stride in outer if rows_count and length > 1]
        return any(step * size % 16 for step in (placement.offset, *strides))

    def __repr__(self) -> str:
        return f"Case.from_id({self.id!r})"


@lru_cache(maxsize=4)  # Callers ask about one case several times in a row.
def _placements(problem: Problem, layouts: Layouts) -> dict[str, Placement]:
    return {tensor: place(problem, tensor, getattr(layouts, tensor)) for tensor in problem.tensors}


def axis_choices(axis: str) -> tuple[str, ...]:
    """Returns the values of an axis that takes one of a few names, and an empty tuple for any other axis."""
    if axis.endswith(_LAYOUT):
        return layout_names(axis.removesuffix(_LAYOUT))
    return NAMED_AXES.get(axis, ())


def grid(**axes: Any) -> list[Case]:
    """Returns every combination of the axes given as lists: `grid(dtype=["fp16", "bf16"], q_len=[1, 65])`."""
    choices = {axis: value if isinstance(value, list | tuple | range) else [value] for axis, value in axes.items()}
    if empty := [axis for axis, values in choices.items() if not values]:
        raise CaseError(f"no values given for {', '.join(empty)}")
    combinations = itertools.product(*choices.values())
    return list(dict.fromkeys(Case.of(**dict(zip(choices, values, strict=True))) for values in combinations))
