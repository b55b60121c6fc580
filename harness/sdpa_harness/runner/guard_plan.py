"""Decides on which cases each guard runs beside the unguarded check."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sdpa_cases import Case
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.operands.placement import Placement
from sdpa_cases.operands.tensors import call_options
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.traits import has_hidden_rows
from sdpa_harness import guards
from sdpa_harness.backends.families.torch_sdpa import default_kernel
from sdpa_harness.checks.model_runs import calls_in_model
from sdpa_harness.guards.calls import Guard
from sdpa_harness.results.records import AVOIDED_KERNELS

# These predicates say which cases a guard alters. The guards read values, or are slow on meta tensors.
_ALTERS: dict[str, Callable[[Case], bool]] = {
    "align-mask": lambda case: _has_mask_tensor(case),
    "keep-saved-strides": lambda case: case.problem.autograd == "save_on_cpu",
    "repeat-kv": lambda case: case.problem.kv_heads != case.problem.heads,
    "cast-mask": lambda case: _has_mask_tensor(case) and case.problem.mask_type == "fp32",
    "rescue-rows": lambda case: has_hidden_rows(case) and not case.problem.sinks,  # A sink rescues them itself.
    "fold-scale": lambda case: case.problem.scale not in (None, 1),
}


def guarded_cases(names: Sequence[str], cases: Sequence[Case], device: torch.device) -> dict[str, frozenset[str]]:
    """Returns each guard's case ids. A built-in guard runs where it alters a call, and a user's wherever it can."""

    def is_altered(part: str, case: Case) -> bool:
        if not case.problem.can_be_guarded:
            return False
        if case.problem.invalid != "none" or part == "reject-invalid":
            return case.problem.invalid != "none" and part == "reject-invalid"
        if part not in guards.BUILT_IN:
            return True
        calls = calls_in_model(case.problem) if isinstance(case.problem, ModelProblem) else [case]
        return any(_built_in_alters(part, call, device) for call in calls)

    found: dict[str, set[str]] = {name: set() for name in names}
    for case, name in itertools.product(cases, names):  # Going case by case keeps its placements cached.
        if any(is_altered(part, case) for part in name.split("+")):
            found[name].add(case.id)
    return {name: frozenset(ids) for name, ids in found.items()}


def _built_in_alters(name: str, case: Case, device: torch.device) -> bool:
    if name in _ALTERS:
        return _ALTERS[name](case)
    if kernel := AVOIDED_KERNELS.get(name):
        return (kernel == "cpu") == (device.type == "cpu") and _default_kernel(case, device) == kernel
    return alters(guards.BUILT_IN[name], case)


_default_kernel = functools.cache(default_kernel)


def _has_mask_tensor(case: Case) -> bool:
    problem = case.problem
    return problem.mask != "none" and problem.mask_type != "causal_bias" and 0 not in problem.shape("mask")


def _on_meta(placement: Placement, dtype: torch.dtype) -> torch.Tensor:
    buffer = torch.empty(placement.end, dtype=dtype, device="meta")
    return buffer.as_strided(placement.shape, placement.strides, placement.offset)


def alters(guard: Guard, case: Case) -> bool:
    """Returns whether the guard passes on anything but the very arguments that it got. Meta tensors are enough."""
    views = {
        name: _on_meta(placement, torch_dtype(case.problem.dtype_of(name)))
        for name, placement in case.call_placements().items()
        if (name, case.problem.mask_type) != ("mask", "causal_bias")
    }
    tensors, options = [views[name] for name in "qkv"], call_options(case.problem, views.get("mask"))
    passed: list[Any] = []

    def spy(*args: Any, **kwargs: Any) -> Any:
        passed.extend([*args, *kwargs.values()])

    guard(spy)(*tensors, **options)
    return list(map(id, passed)) != list(map(id, [*tensors, *options.values()]))
