"""Chooses the kind of a problem. Each kind has axes and rules of its own, beside those of a dense call."""

from dataclasses import fields
from typing import Any

from sdpa_cases.axes import AXES, DEFAULTS, ModelAxes, PackedAxes
from sdpa_cases.errors import CaseError
from sdpa_cases.kinds.dense import DenseProblem
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.problem import Problem

# A problem is of a kind if it sets the first axis of that kind.
_OWN_AXES: dict[type[Problem], list[str]] = {
    ModelProblem: [each.name for each in fields(ModelAxes)],
    PackedProblem: [each.name for each in fields(PackedAxes)],
}


def problem_of(**axes: Any) -> Problem:
    """Makes a problem of the kind that the axes call for. An axis of another kind must have its default."""
    kind = next((kind for kind, (first, *_) in _OWN_AXES.items() if _is_set(first, axes)), DenseProblem)
    for other, names in _OWN_AXES.items():
        for name in names if other is not kind else ():
            if _is_set(name, axes):
                raise CaseError(f"{name} needs {names[0] if kind is DenseProblem else 'a case without a model'}")
            axes.pop(name, None)
    return kind(**axes)


def _is_set(name: str, axes: dict[str, Any]) -> bool:
    return name in axes and axes[name] is not DEFAULTS[name] and AXES[name].checked(name, axes[name]) != DEFAULTS[name]
