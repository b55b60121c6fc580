"""The test for bias allows a gradient what a scale that is off by one unit does to it, and no more."""

import pytest
import torch

from builders import check_here
from sdpa_cases import Case
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import FORMATS, Conventions
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.selftest.tiled import Call
from sdpa_harness.selftest.variants import VARIANTS

CPU = torch.device("cpu")
UNIT = FORMATS["fp32"].unit


def expected_with(problem, factor, keep=None):
    oracle = Oracle(problem, CPU, keep)
    oracle.operands.scale *= factor
    return oracle.expectation(Interpretation(Conventions())).tensors


@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"scale": 4},
        {"scale": -1},
        {"causal": True},
        {"softcap": 1.5},
        {"sinks": True},
        {"dropout": 0.25},
        {"mask": "holes", "mask_type": "additive", "mask_shape": "qk", "grads": "qkvm"},
        {"mask": "dead_rows", "mask_type": "additive", "mask_fill": "min", "grads": "qkvm"},
    ],
    ids=str,
)
def test_the_allowed_bias_of_a_gradient_is_its_derivative_by_the_scale(axes):
    problem = Case.of(dtype="fp32", heads=2, q_len=9, kv_len=40, head_dim=16, **{"grads": "qkv"} | axes).problem
    draws = torch.rand(problem.score_shape, generator=torch.Generator().manual_seed(0))
    keep, step = draws >= problem.dropout if problem.dropout else None, 1e-6
    below, right, above = (expected_with(problem, factor, keep) for factor in (1 - step, 1, 1 + step))
    for name in problem.gradients:
        value, derivative = right[name].value, (above[name].value - below[name].value) / (2 * step)
        through_weights = derivative - value if name in ("dq", "dk") else derivative
        wanted = through_weights.abs() + value.abs()
        torch.testing.assert_close(right[name].allowed_bias / UNIT, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2, 4, 8])
@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 600), (31, 129)])
@pytest.mark.parametrize(("units", "biased"), [(-1, set()), (1, set()), (8, {"dk", "dv", "dmask"})])
def test_a_wrong_scale_is_a_bias_only_beyond_its_rounding(scale, q_len, kv_len, units, biased):
    mask = {"mask": "holes", "mask_type": "additive", "mask_shape": "bhqk"}
    sizes = {"batch": 4, "heads": 8, "q_len": q_len, "kv_len": kv_len, "head_dim": 32}
    problem = Case.of(dtype="fp32", scale=scale, grads="qkvm", **sizes, **mask).problem
    wrong = expected_with(problem, 1 + units * UNIT)
    outputs = {name: wrong[name].value.float() for name in problem.gradients}
    failed = {each.tensor for each in Oracle(problem, CPU).judge(outputs, Conventions()).findings}
    assert failed >= biased if biased else not failed


@pytest.mark.parametrize(
    "axes",
    [
        {"batch": 2, "heads": 3, "q_len": 31, "scale": 4, "seed": 5127},
        {"batch": 8, "heads": 8, "q_len": 4, "scale": 3.3, "seed": 3},
    ],
    ids=str,
)
def test_three_tf32_products_pass_where_most_keys_have_tiny_gradients(axes):
    kernel = VARIANTS["3xtf32-half-sums"]
    assert check_here(kernel, dtype="fp32", kv_len=1281, head_dim=32, grads="kv", **axes).findings == []


def test_three_tf32_products_shrink_as_those_of_cutlass_do():
    left, right = torch.randn(2, 1, 1, 500, 1, generator=torch.Generator().manual_seed(0))
    found = VARIANTS["3xtf32-half-sums"].product(Call(left, right, right), left, right.mT)
    assert float((1 - found / (left.double() @ right.double().mT)).mean()) == pytest.approx(2**-24, rel=0.2)
