"""Runs drafts of a reproduction, which the harness has just written itself. In a worker."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.features import KEYWORDS
from sdpa_cases.operands.values import rotation_tensors, values
from sdpa_cases.problem import Problem
from sdpa_cases.traits import has_independent_errors
from sdpa_harness import guards
from sdpa_harness.adapters import packed_attention
from sdpa_harness.checks.setup import Setup
from sdpa_harness.devices import device_fault, reference_device
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.aggregates import plain_limits
from sdpa_harness.oracle.compare import compare
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.results.failures import without_particulars

PASSED = "passed"
_ROUNDING_UP = 1.01  # a limit is printed with three digits
_OTHER_DRAW = 4


def conventions(setup: Setup) -> Conventions:
    return setup.conventions(setup.case.problem)


def write_values(setup: Setup, path: Path) -> None:
    problem = setup.case.problem
    tensors = [*values(problem).values(), *(rotation_tensors(problem) if problem.rotary != "none" else ())]
    path.write_bytes(torch.cat([each.double().flatten() for each in tensors]).numpy().tobytes())


def _run(source: str, path: Path, setup: Setup, **given: Any) -> dict[str, Any]:
    names = {"__file__": str(path), **given}
    sys.path.insert(0, str(path.parent))  # as Python does for a script
    setup.timer.start_call()
    try:
        exec(compile(source, path.name, "exec"), names)
    finally:
        setup.timer.end_call()
    return names


def has_a_right_kernel(problem: Problem) -> bool:
    """Whether one of torch's kernels can take the backend's place."""
    if isinstance(problem, PackedProblem):
        return not problem.features.keys() & KEYWORDS.keys() - {"left"}
    return bool(problem.head_dim) and not problem.features


def ending(setup: Setup, source: str, path: Path, control: bool) -> str:
    """The error in which the script ends, or PASSED. A control has a right kernel in place of the backend."""
    right = packed_attention.gather if isinstance(setup.case.problem, PackedProblem) else _right
    try:
        _run(source, path, setup, **({"attention": right} if control else {}))
    except (Exception, SystemExit) as error:
        return without_particulars(device_fault(setup.device) or one_line(error))
    return PASSED


@guards.reject_invalid
@guards.repeat_kv
@guards.rescue_rows
def _right(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    def widened(tensor: Tensor) -> Tensor:
        tensor = tensor.to(reference_device(query.device))
        return tensor.double() if tensor.is_floating_point() else tensor

    mask = widened(attn_mask) if type(attn_mask) is Tensor else attn_mask
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(widened(query), widened(key), widened(value), mask, **options)
    return out.to(query.dtype).to(query.device)


def limit_for_any_draw(setup: Setup, tensor: str) -> float:
    """For a script that draws other values than the case's, of the same kind."""
    interpretation = Interpretation(conventions(setup))
    budgets = (
        Oracle(step, setup.device).expectation(interpretation).tensors[tensor].budget
        for step in setup.case.problem.steps
    )
    return _OTHER_DRAW * max(float(budget.max()) for budget in budgets)


def limits(setup: Setup, source: str, path: Path, tensor: str) -> dict[str, float]:
    """What the error budget allows on the script's own tensors."""
    try:
        names = _run(source, path, setup)
    except Exception:
        return {}
    problem = setup.case.problem
    if setup.case.layouts.mask.startswith("expanded"):
        problem = replace(problem, mask_shape="bhqk")
    given = dict(values(problem))
    given |= {
        name: names[name].detach().reshape(each.shape) for name, each in given.items() if type(names[name]) is Tensor
    }
    keep = names["kept"].reshape(problem.score_shape) if problem.dropout else None
    interpretation = Interpretation(conventions(setup))
    expectation = Oracle(problem, setup.device, keep, given).expectation(interpretation)
    expected, found = expectation.tensors[tensor], names["found"].detach()
    budget = expected.budget.expand_as(expected.value).flatten()
    formula = names["expected"].detach().to(found.dtype).reshape(expected.value.shape)
    formula = formula.masked_fill((expected.value == -math.inf).cpu(), -math.inf)
    if not has_a_right_kernel(problem) and compare(tensor, formula, expected).finding:
        return {}  # no kernel of torch's can serve as a control, so the script's formula is held against ours
    error = (found.to(budget).flatten() - names["expected"].detach().to(budget).flatten()).abs()
    index = int((error / budget).nan_to_num(nan=math.inf).argmax())
    figures = {"largest": float(budget.max()), "element": float(budget[index])}
    if tensor == "dv":
        figures["sum"] = float(expectation.tensors["dv_sum"].budget.max())
    if (
        has_independent_errors(problem)
        and tensor not in ("lse", "dsinks")
        and interpretation.conventions.precision is None
    ):
        figures["bias"], figures["rms"] = plain_limits(expected, found.dtype, interpretation.precision(problem).unit)
    finite = {measure: _ROUNDING_UP * limit for measure, limit in figures.items() if math.isfinite(limit)}
    return finite | {"index": index}
