"""Chooses cases by their axes, and describes their tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sdpa_cases import Case, CaseError
from sdpa_cases.axis_values import axis_value
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.layouts import element_bytes
from sdpa_cases.operands.packing import Packing
from sdpa_harness.errors import UsageError
from sdpa_harness.report.examples import report_lines


def matching(cases: Iterable[Case], conditions: Sequence[str]) -> list[Case]:
    """Returns the cases that meet all conditions. Each condition is `axis=a,b` or `axis=low..high`."""
    try:
        tests = [_test(condition) for condition in conditions]
    except CaseError as error:
        raise UsageError(str(error)) from None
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


def describe(case: Case) -> list[str]:
    problem, lines = case.problem, []
    if isinstance(problem, ModelProblem):
        return [f"the model {problem.model}, which makes calls of its own"]
    if isinstance(problem, PackedProblem):
        packing = Packing(problem)
        forms = {name: packing.placement(name) for name in ("q", "k", "v", "out")}
        lines = [
            f"{name:9} {problem.dtype}, shape {each.shape}, strides {each.strides}" for name, each in forms.items()
        ]
        steps = [packing.step(step).metadata for step in problem.steps]
        return lines + [
            f"step {at}    {name} {each}" for at, step in enumerate(steps, 1) for name, each in step.items()
        ]
    for tensor, placement in case.call_placements().items():
        if (tensor, problem.mask_type) == ("mask", "causal_bias"):
            lines.append(f"mask      a CausalBias of {problem.q_len} by {problem.kv_len}, which holds no data")
            continue
        dtype = problem.mask_dtype if tensor == "mask" else problem.dtype
        line = f"{tensor:9} {dtype}, shape {placement.shape}, strides {placement.strides}, offset {placement.offset}"
        line += f" ({placement.offset * element_bytes(problem, tensor)} bytes)" if placement.offset else ""
        lines.append(line + (f", in the buffer {placement.shared}" if placement.shared else ""))
    if problem.invalid != "none":
        lines.append(f"the invalid call {problem.invalid} is made from these")
    return lines + report_lines(case.id)
