"""Loads a capture as a suite."""

from dataclasses import replace

from sdpa_cases import captured
from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError, blaming


def from_capture(path: str, values: str | None = None) -> dict[Case, list[str]]:
    """Maps each distinct call to its modules. `values` is "generated", "real", or None for real ones where stored."""
    modules: dict[Case, dict[str, None]] = {}
    for number, line in captured.open_capture(path).lines.items():
        if line.case is None:
            continue
        with blaming(f"{path}, line {number}"):
            case = Case.from_id(line.case)
            if line.data and values != "generated":
                # Dropout is judged on weights that are not tiny, and real ones may be.
                case = replace(case, problem=replace(case.problem, data=line.data, dropout=0.0))
                captured.values_file(line.data)
        modules.setdefault(case, {})[line.module] = None
    with blaming(path):
        for case in {(case.problem.pattern, case.problem.shape("mask")): case for case in modules}.values():
            if case.problem.pattern:
                captured.visible_keys(case.problem)
        if not modules:
            raise CaseError("holds no call")
        if values == "real" and not any(case.problem.data for case in modules):
            raise CaseError("holds no real values; capture with --values")
    return {case: list(names) for case, names in modules.items()}
