"""Pins each term of the error budget from both sides.

budget_pins.toml gives each term an element whose budget that term dominates, and two sizes of error. The smaller passes
only while the term is there, and the larger would pass if the term were doubled.
"""

from pathlib import Path

import msgspec
import pytest
import torch

from sdpa_cases import Case
from sdpa_harness.oracle import rounding
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.selftest.variants import VARIANTS

PINS = msgspec.toml.decode(Path(__file__).with_name("budget_pins.toml").read_bytes())
CPU = torch.device("cpu")


class MergesByLogSumExp(Tiled):
    def combine(self, call, parts):
        outs, peaks, totals = map(torch.stack, zip(*parts, strict=True))
        each = peaks + totals.log()
        whole = each.logsumexp(0)
        return (outs * (each - whole).exp().nan_to_num()).sum(0), whole, torch.ones_like(whole)


KERNELS = {**VARIANTS, "merges-by-lse": MergesByLogSumExp(key_block=8, splits=4)}


def outputs_of(kernel, case):
    inputs = case.inputs()
    out = KERNELS[kernel](inputs.q, inputs.k, inputs.v, **inputs.options)
    gradients = torch.autograd.grad(out, list(inputs.leaves.values()), inputs.grad_out) if inputs.leaves else ()
    return {"out": out.detach(), **dict(zip(inputs.leaves, gradients, strict=True))}


def passes(case, outputs, aggregates=False, **conventions):
    return not Oracle(case.problem, CPU).judge(outputs, Conventions(**conventions), aggregates=aggregates).findings


def passes_with_an_error(pin, size):
    """The error lies in one element, or it is a `bias` of all of them, or `noise` of that size in each."""
    case, name, conventions = Case.from_id(pin["case"]), pin["tensor"], pin.get("conventions", {})
    right = Oracle(case.problem, CPU).expectation(Interpretation(Conventions(**conventions))).tensors
    found = right[name].value.contiguous().clone()
    if pin["error"] == "bias":
        found *= 1 + size
    elif pin["error"] == "noise":
        found.view(-1, 2)[:] += size * torch.tensor([1, -1])
    else:
        found.view(-1)[pin["error"]] += size
    return passes(case, {"out": right["out"].value, name: found}, isinstance(pin["error"], str), **conventions)


@pytest.mark.parametrize("term", PINS)
def test_an_error_that_the_term_explains_passes(term):
    assert passes_with_an_error(PINS[term], PINS[term]["accepted"])


@pytest.mark.parametrize("term", PINS)
def test_an_error_that_only_a_wider_term_would_explain_fails(term):
    assert not passes_with_an_error(PINS[term], PINS[term]["rejected"])


@pytest.mark.parametrize("term", [term for term, pin in PINS.items() if "needed_by" in pin])
def test_a_correct_kernel_that_needs_the_term_passes(term):
    kernel, case_id = PINS[term]["needed_by"]
    case, aggregates = Case.from_id(case_id), isinstance(PINS[term]["error"], str)
    assert passes(case, outputs_of(kernel, case), aggregates, unfused=kernel == "unfused")


def test_without_its_ceiling_a_rebuilt_weight_turns_the_budget_into_nan(monkeypatch):
    case = Case.of(dtype="bf16", values="overflow", grads="qkv")
    outputs = outputs_of("prescaled-q", case)
    assert passes(case, outputs)
    monkeypatch.setattr(rounding, "MAX_LOG_WEIGHT", torch.inf)
    assert not passes(case, outputs)


@pytest.mark.parametrize(
    ("axes", "unfused"),
    [
        ({"mask": "dead_rows", "sinks": True}, False),
        ({"mask": "dead_rows", "sinks": True}, True),
        ({"mask": "left_padding", "softcap": 1.5}, True),
        ({"mask": "left_padding", "left": 1}, True),
    ],
)
def test_the_lowest_float64_in_a_mask_leaves_a_tight_budget(axes, unfused):
    case = Case.of(dtype="fp64", q_len=7, kv_len=9, grads="qkvm", mask_type="additive", mask_fill="min", **axes)
    expected = Oracle(case.problem, CPU).expectation(Interpretation(Conventions(unfused=unfused))).tensors
    right = {name: expected[name].value for name in ("out", "dq", "dk", "dv", "dmask")}
    assert passes(case, right, unfused=unfused)
    for name, value in right.items():
        assert not passes(case, right | {name: value + 1e-9}, unfused=unfused)


@pytest.mark.parametrize(("factor", "judged"), [(1, True), (0.5, False)])
def test_gradients_are_judged_until_the_log_sum_exp_is_lost(monkeypatch, factor, judged):
    case = Case.of(dtype="bf16", batch=1, heads=1, q_len=1, values="large", scale=6, grads="q")
    outputs = outputs_of("prescaled-q", case)
    monkeypatch.setattr(rounding, "LOST_LSE", factor * rounding.LOST_LSE)
    assert passes(case, outputs | {"dq": outputs["dq"] + 1e6}) != judged


def test_a_correct_backward_can_return_anything_once_the_log_sum_exp_is_lost(monkeypatch):
    case = Case.of(dtype="bf16", values="overflow", grads="qkv")
    outputs = outputs_of("prescaled-k-in-backward", case)
    assert passes(case, outputs)
    monkeypatch.setattr(rounding, "LOST_LSE", torch.inf)
    assert not passes(case, outputs)
