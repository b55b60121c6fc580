"""Judges a kernel's outputs by other projects' tolerances, for comparison with our error limits. Runs in a worker."""

import functools
import math

import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_harness.checks.calls import Caller, KernelRaised, Setup, Timer
from sdpa_harness.checks.check import Check
from sdpa_harness.oracle.reference import math_outputs
from sdpa_harness.targets import Target

RULES = ("PyTorch", "flash-attention", "allclose(2e-2)")

# These factors come from PyTorch's tests for efficient attention with a mask, and from flash-attention's main tests.
_TORCH_FACTORS = {"out": 4, "dq": 160, "dk": 25, "dv": 8, "dmask": 45}
_FLASH_FACTORS = {"out": 2, "dq": 3, "dk": 3, "dv": 3, "dmask": 3}
_MIN_TOLERANCE = 1e-5


def rejecting_rules(setup: Setup) -> set[str]:
    """Returns the names of the tolerance rules under which the kernel's outputs fail."""
    caller = Caller(setup)
    try:
        outputs, malformed = caller.split_valid_outputs(caller.call())
    except KernelRaised:
        return set(RULES)
    reference, limits = _reference_and_limits(setup.case.problem, setup.device, setup.timer)
    rejected = set(RULES) if malformed else set()
    for name, found in outputs.items():
        found = found.cpu().double()
        error = _largest_error(found, reference[name])
        rejected |= {rule for rule, limit in limits[name].items() if error > limit}
        if not torch.allclose(found, reference[name], rtol=2e-2, atol=2e-2):
            rejected.add("allclose(2e-2)")
    return rejected


def _largest_error(found: Tensor, reference: Tensor) -> float:
    return float((found.detach().cpu().double() - reference).abs().nan_to_num(nan=math.inf, posinf=math.inf).max())


@functools.lru_cache(maxsize=1)
def _reference_and_limits(
    problem: Problem, device: torch.device, timer: Timer
) -> tuple[dict[str, Tensor], dict[str, dict[str, float]]]:
    """Returns the reference and each rule's tolerance: a multiple of the error of MATH or of same-dtype attention."""
    reference = {name: tensor.detach() for name, tensor in math_outputs(problem, torch.device("cpu")).items()}
    by_math = Caller(Setup.load(Check(Case(problem), Target("math")), device, timer)).call().outputs
    in_dtype = _attention_in_dtype(problem, device)
    limits = {
        name: {
            "PyTorch": max(_MIN_TOLERANCE, _TORCH_FACTORS[name] * _largest_error(by_math[name], exact)),
            "flash-attention": _MIN_TOLERANCE + _FLASH_FACTORS[name] * _largest_error(in_dtype[name], exact),
        }
        for name, exact in reference.items()
    }
    return reference, limits


def _attention_in_dtype(problem: Problem, device: torch.device) -> dict[str, Tensor]:
    inputs = Case(problem).inputs(device)
    k, v = (tensor.repeat_interleave(problem.heads // problem.kv_heads, dim=1) for tensor in (inputs.k, inputs.v))
    scores = inputs.q @ (k * problem.effective_scale).mT
    mask = inputs.options.get("attn_mask")
    if problem.causal:
        mask = torch.ones(problem.q_len, problem.kv_len, dtype=torch.bool, device=device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    out = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v
    gradients = torch.autograd.grad(out, list(inputs.leaves.values()), inputs.grad_out) if problem.grads else ()
    return {"out": out, **dict(zip(inputs.leaves, gradients, strict=True))}
