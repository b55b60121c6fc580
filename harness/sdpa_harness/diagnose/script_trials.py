"""Runs drafts of a reproduction, which the harness has just written itself. In a worker."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases.traits import has_independent_errors
from sdpa_cases.values import rotation_tensors, values
from sdpa_harness import guards
from sdpa_harness.adapters import packed_attention
from sdpa_harness.devices import device_fault, reference_device
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.aggregates import plain_limits
from sdpa_harness.oracle.compare import compare
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.oracle.reference import Reading
from sdpa_harness.results.causes import without_particulars
from sdpa_harness.runner.calls import conventions_of
from sdpa_harness.runner.loading import load_backend, load_guard
from sdpa_harness.runner.messages import KERNEL_RETURNED, KERNEL_STARTED, Check

Notify = Callable[[object], None]
_ROUNDING_UP = 1.01  # a limit is printed with three digits
_OTHER_DRAW = 4


def conventions(check: Check, device: torch.device, notify: Notify) -> Conventions:
    guard = load_guard(check.guard) if check.guard else None
    return conventions_of(load_backend(check.backend), guard, check.case.problem)


def write_values(check: Check, device: torch.device, notify: Notify, path: Path) -> None:
    problem = check.case.problem
    tensors = [*values(problem).values(), *(rotation_tensors(problem) if problem.rotary != "none" else ())]
    path.write_bytes(torch.cat([each.double().flatten() for each in tensors]).numpy().tobytes())


def _run(source: str, path: Path, notify: Notify, **given: Any) -> dict[str, Any]:
    names = {"__file__": str(path), **given}
    sys.path.insert(0, str(path.parent))  # as Python does for a script
    notify(KERNEL_STARTED)
    try:
        exec(compile(source, path.name, "exec"), names)
    finally:
        notify(KERNEL_RETURNED)
    return names


def ending(check: Check, device: torch.device, notify: Notify, source: str, path: Path, control: bool) -> str:
    """The error in which the script ends, or "passed". A control has a right kernel in place of the backend."""
    right = packed_attention.gather if check.case.problem.requests else _right
    try:
        _run(source, path, notify, **({"attention": right} if control else {}))
    except (Exception, SystemExit) as error:
        return without_particulars(device_fault(device) or one_line(error))
    return "passed"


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


def limit_for_any_draw(check: Check, device: torch.device, notify: Notify) -> float:
    """For a script that draws other values than the case's, of the same kind."""
    reading = Reading(conventions(check, device, notify))
    budgets = (Oracle(step, device).expectation(reading).tensors["out"].budget for step in check.case.problem.steps)
    return _OTHER_DRAW * max(float(budget.max()) for budget in budgets)


def limits(
    check: Check, device: torch.device, notify: Notify, source: str, path: Path, tensor: str
) -> dict[tuple[str, str], float]:
    """What the error budget allows on the script's own tensors."""
    try:
        names = _run(source, path, notify)
    except Exception:
        return {}
    problem = check.case.problem
    if check.case.layouts.mask.startswith("expanded"):
        problem = replace(problem, mask_shape="bhqk")
    given = dict(values(problem))
    given |= {
        name: names[name].detach().reshape(each.shape) for name, each in given.items() if type(names[name]) is Tensor
    }
    keep = names["kept"].reshape(problem.score_shape) if problem.dropout else None
    reading = Reading(conventions(check, device, notify))
    expectation = Oracle(problem, device, keep, given).expectation(reading)
    expected, found = expectation.tensors[tensor], names["found"].detach()
    budget = expected.budget.expand_as(expected.value).flatten()
    if problem.features and compare(tensor, names["expected"].to(found.dtype), expected).finding:
        return {}  # no kernel of torch's can serve as a control, so the script's formula is held against ours
    error = (found.to(budget).flatten() - names["expected"].detach().to(budget).flatten()).abs()
    index = int((error / budget).nan_to_num(nan=math.inf).argmax())
    figures = {"largest": float(budget.max()), "element": float(budget[index])}
    if tensor == "dv":
        figures["sum"] = float(expectation.tensors["dv_sum"].budget.max())
    if has_independent_errors(problem) and reading.conventions.precision is None:
        figures["bias"], figures["rms"] = plain_limits(expected, found.dtype, reading.precision(problem).unit)
    finite = {(tensor, measure): _ROUNDING_UP * limit for measure, limit in figures.items() if math.isfinite(limit)}
    return finite | {(tensor, "index"): index}
