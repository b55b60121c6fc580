"""Says which call a built-in guard passes on, since a known issue is about the call that the kernel gets."""

import functools
from typing import Any

from sdpa_cases import Case
from sdpa_cases.operands.placement import Placement
from sdpa_cases.variation import changed


@functools.lru_cache(maxsize=256)  # Every issue asks about the same check.
def as_passed_on(case: Case, guard: str | None) -> Case:
    """Returns the case without the triggers that the guard removes. What a user's guard does is not known."""
    for name in guard.split("+") if guard else ():
        if changes := _changes(case, name):
            case = changed(case, after=None, **changes) or case
    return case


def _changes(case: Case, guard: str) -> dict[str, Any]:
    problem = case.problem
    match guard:
        case "contiguous-qkv" if not problem.why_no_layouts:
            return {f"{name}_layout": "contiguous" for name in "qkv" if not _is_contiguous(case.placements()[name])}
        case "align-qkv" if not problem.why_no_layouts:
            return {f"{name}_layout": "contiguous" for name in "qkv" if case.misaligns(name)}
        case "align-mask":
            return {"mask_layout": "contiguous"}
        case "cast-mask" if problem.mask_type == "fp32":
            return {"mask_type": "additive"}
        case "fold-scale" if problem.scale is not None:
            return {"scale": 1.0}
        case "keep-saved-strides" if problem.autograd == "save_on_cpu":
            return {"autograd": "plain"}
    return {}


def _is_contiguous(placement: Placement) -> bool:
    dims = zip(placement.shape, placement.strides, Placement.dense(placement.shape).strides, strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)
