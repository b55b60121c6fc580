"""Runs a reproduction script in a worker, to choose its error limit and to see how it ends.

The scripts come straight from `Script.render`, never from a user. Each function is called in a worker.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases.facts import has_independent_errors
from sdpa_cases.features import KEYWORDS
from sdpa_cases.problem import Problem
from sdpa_cases.values import rotation_tensors, values
from sdpa_harness import guards
from sdpa_harness.checks.calls import Setup
from sdpa_harness.devices import device_fault, reference_device
from sdpa_harness.errors import one_line
from sdpa_harness.libraries import triton_on_cpu
from sdpa_harness.libraries.pytorch import packed_attention
from sdpa_harness.oracle.compare import Aggregates, Oracle, compare
from sdpa_harness.oracle.conventions import Conventions, Precision
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.results.failures import normalize_error

PASSED = "passed"
_ROUNDING_UP = 1.01  # A limit is printed with three digits, which must not round it down.
_FACTOR_FOR_OTHER_VALUES = 4


class Limit(NamedTuple):
    """How much error a script allows."""

    measure: str  # This is "largest", "element", "sum", "bias" or "rms".
    value: float
    element: int = 0  # This is the flat index for the measure "element".


def conventions_of(setup: Setup) -> Conventions:
    return setup.conventions(setup.case.problem)


class UsersKernel(NamedTuple):
    """What a script must do to call a user's kernel as the check did."""

    is_interpreted: bool = False
    adaptation: dict[str, Any] | None = None


def users_kernel(setup: Setup) -> UsersKernel:
    return UsersKernel(not setup.backend.name and triton_on_cpu.has_kernels(), setup.backend.adaptation)


def write_values(setup: Setup, path: Path) -> dict[str, int]:
    """Writes the case's tensors one after another as float64, and returns the number of elements in each."""
    problem, tensors = setup.case.problem, dict(values(setup.case.problem))
    if problem.is_rotated:
        tensors["cos"], tensors["sin"], tensors["positions"] = rotation_tensors(problem)
    path.write_bytes(torch.cat([each.double().flatten() for each in tensors.values()]).numpy().tobytes())
    return {name: each.numel() for name, each in tensors.items()}


def torch_supports(problem: Problem) -> bool:
    """Returns whether one of torch's kernels can take the backend's place."""
    if problem.is_packed:
        return not problem.features.keys() & KEYWORDS.keys() - {"left"}
    return bool(problem.head_dim) and not problem.features


def outcome(setup: Setup, source: str, path: Path, *, on_correct_kernel: bool = False) -> str:
    """Returns the error that the script raises, or PASSED."""
    given: dict[str, object] = {}
    if on_correct_kernel:
        given["attention"] = packed_attention.gather if setup.case.problem.is_packed else _float64_sdpa
    try:
        _execute(setup, source, path, given)
    except (Exception, SystemExit) as error:
        return normalize_error(device_fault(setup.device) or one_line(error))
    return PASSED


def packed_limit(setup: Setup, tensor: str) -> Limit:
    """Returns a limit that holds for any values of this kind, since a script for packed requests generates its own."""
    interpretation = Interpretation(conventions_of(setup))
    expectations = (Oracle(step, setup.device).expectation(interpretation) for step in setup.case.problem.steps)
    largest = max(float(each.tensors[tensor].budget.max()) for each in expectations)
    return Limit("largest", float(f"{_FACTOR_FOR_OTHER_VALUES * largest:.3g}"))


def dense_limits(setup: Setup, source: str, path: Path, tensor: str) -> list[Limit]:
    """Returns limits on the error that rounding can explain for the script's tensors, simplest measure first."""
    try:
        names = _execute(setup, source, path, {})
    except Exception:
        return []
    problem = setup.case.problem
    if setup.case.layouts.mask.startswith("expanded"):
        problem = replace(problem, mask_shape="bhqk")
    inputs = dict(values(problem))
    for name, original in inputs.items():
        if type(names[name]) is Tensor:  # A CausalBias holds no data.
            inputs[name] = names[name].detach().reshape(original.shape)
    keep = names["kept"].reshape(problem.score_shape) if problem.dropout else None
    conventions = conventions_of(setup)
    expectation = Oracle(problem, setup.device, keep, inputs).expectation(Interpretation(conventions))
    expected, found, scripts_answer = expectation.tensors[tensor], names["found"].detach(), names["expected"].detach()

    if not torch_supports(problem):  # The script cannot be tried on a correct kernel, so its reference is checked.
        rounded = scripts_answer.to(found.dtype).reshape(expected.value.shape)
        if compare(tensor, rounded.masked_fill((expected.value == -math.inf).cpu(), -math.inf), expected).finding:
            return []

    budget = expected.budget.expand_as(expected.value).flatten()
    error = (found.to(budget).flatten() - scripts_answer.to(budget).flatten()).abs()
    worst = int((error / budget).nan_to_num(nan=math.inf).argmax())
    allowed = {"largest": float(budget.max()), "element": float(budget[worst])}
    if tensor == "dv":
        allowed["sum"] = float(expectation.tensors["dv_sum"].budget.max())
    if has_independent_errors(problem) and tensor not in ("lse", "dsinks") and not conventions.precision:
        unit = Precision.of(problem, conventions).unit
        allowed["bias"], allowed["rms"] = Aggregates(expected, found.dtype, unit, weighted=False).limits()
    return [
        Limit(measure, float(f"{_ROUNDING_UP * value:.3g}"), worst)
        for measure, value in allowed.items()
        if math.isfinite(value)
    ]


def _execute(setup: Setup, source: str, path: Path, given: dict[str, object]) -> dict[str, Any]:
    """Runs the script with the `given` names defined, and returns its variables."""
    names = {"__file__": str(path), **given}
    sys.path.insert(0, str(path.parent))  # Python too puts a script's folder on the path.
    setup.timer.start_call()
    try:
        exec(compile(source, path.name, "exec"), names)
    finally:
        setup.timer.end_call()
    return names


@guards.reject_invalid
@guards.repeat_kv
@guards.rescue_rows
def _float64_sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    def widened(tensor: Tensor) -> Tensor:
        tensor = tensor.to(reference_device(query.device))
        return tensor.double() if tensor.is_floating_point() else tensor

    mask = widened(attn_mask) if type(attn_mask) is Tensor else attn_mask
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(widened(query), widened(key), widened(value), mask, **options)
    return out.to(query.dtype).to(query.device)
