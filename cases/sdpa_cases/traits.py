"""Facts about a case that follow from several axes at once."""

from collections.abc import Callable

from sdpa_cases import masks
from sdpa_cases.case import Case
from sdpa_cases.overlap import first_at_address


def _empty_rows(case: Case) -> bool:
    return case.problem.kv_len == 0 or (case.problem.mask_fill == "-inf" and has_hidden_rows(case))


def has_hidden_rows(case: Case) -> bool:
    """Whether the mask hides every key from some row, by whatever fill."""
    problem = case.problem
    if problem.mask == "none" or problem.is_empty or problem.huge:
        return False
    if problem.pattern:  # its name counts them, so that reports need no capture
        return not problem.pattern.endswith(".0")
    visible = masks.visible_keys(problem)
    if problem.mask_overlap:
        visible = visible.ravel()[first_at_address(problem, "mask")]
    return not visible.any(-1).all()


def _rows_overlap(case: Case) -> bool:
    return any(
        each.shape[2] > 1 and each.strides[2] < each.shape[3] and each.strides[3] == 1
        for tensor, each in case.placements().items()
        if tensor != "mask"
    )


def _mask_broadcasts_keys(case: Case) -> bool:
    return case.problem.mask_shape.endswith("1") and case.problem.kv_len > 1


TRAITS: dict[str, Callable[[Case], bool]] = {
    "empty_rows": _empty_rows,
    "rows_overlap": _rows_overlap,
    "mask_broadcasts_keys": _mask_broadcasts_keys,
}
