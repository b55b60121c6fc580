"""Coarser arithmetic passes where it is declared or documented, and nowhere else."""

import copy
import types

import pytest
import torch

from builders import check_here, make_run, review
from sdpa_cases import Case
from sdpa_cases.generate import random_case
from sdpa_harness import supports
from sdpa_harness.backends import environment
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.selftest.planted import FAULTS
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.selftest.variants import VARIANTS

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TRAINING = {"heads": 2, "q_len": 40, "kv_len": 140, "head_dim": 32, "grads": "qkv"}


@pytest.mark.parametrize(
    ("variant", "declaration", "axes"),
    [
        ("flushes-fp16", "flushes_fp16", {"dtype": "fp16", "values": "pick"}),
        ("truncates-bf16", "truncates_bf16", {"dtype": "bf16"}),
        ("unfused", "unfused", {"dtype": "bf16", "values": "negative"}),
    ],
)
def test_a_kernel_passes_only_if_it_declares_its_arithmetic(variant, declaration, axes):
    kernel, declare = copy.copy(VARIANTS[variant]), supports(**{declaration: True})
    assert check_here(supports()(kernel), **TRAINING, **axes).status == "fail"
    assert check_here(declare(kernel), **TRAINING, **axes).findings == []
    assert (
        check_here(declare(FAULTS["numerics/scale-ignored"]()), **TRAINING, dtype=axes["dtype"], scale=0.2).status
        == "fail"
    )


@pytest.mark.parametrize(("declaration", "dtype"), [("flushes_fp16", "bf16"), ("truncates_bf16", "fp16")])
def test_a_declaration_leaves_the_budget_of_other_dtypes_alone(declaration, dtype):
    kernels = (supports(**{declaration: flag})(copy.copy(VARIANTS["split-kv"])) for flag in (False, True))
    assert len({check_here(kernel, **TRAINING, dtype=dtype).ratio for kernel in kernels}) == 1


@pytest.mark.parametrize("tiny", ["q", "k", "v", "grad_out"])
def test_inputs_that_are_subnormal_throughout_may_be_flushed(tiny):
    case = Case.of(dtype="fp16", **TRAINING)
    given = {name: each.abs() * (2**-17 if name == tiny else 64) for name, each in case.inputs().views.items()}
    given |= {name: given[name] / 64 for name in "qk" if tiny not in "qk"}
    leaves = [given[name].clone().requires_grad_() for name in "qkv"]
    out = VARIANTS["flushes-fp16"](*leaves)
    gradients = torch.autograd.grad(out, leaves, given["grad_out"])
    outputs = {"out": out.detach(), **dict(zip(("dq", "dk", "dv"), gradients, strict=True))}
    oracle = Oracle(case.problem, CPU, given=given)
    assert oracle.judge(outputs, Conventions(flushes_fp16=True), aggregates=False).findings == []
    assert oracle.judge(outputs, Conventions(), aggregates=False).findings


@pytest.mark.parametrize("backend", ["math", "cpu"])
@pytest.mark.parametrize(
    "case_id",
    [
        "fp32-b1-h1-lq32-lk64-d128-values:offset-grad:qkv-vrep:d-dorep:bhld",
        "fp32-b1-h1-lq32-lk64-d512-grad:qkv-qrep:d-krep:d",
        "fp64-b1-h1-lq32-lk64-d512-values:large-grad:qkv-qrep:d-krep:d-vrep:d-dorep:d",
    ],
)
def test_torch_passes_where_all_terms_of_a_dot_product_are_equal(backend, case_id):
    assert check_here(backend, **Case.from_id(case_id).axes()).findings == []


def test_the_fuzzer_reaches_dot_products_of_equal_terms():
    problems = [random_case(0, number).problem for number in range(400)]
    for pair in (("q", "k"), ("v", "grad_out")):
        assert any(each.head_dim >= 128 and all("d" in each.repeats(name) for name in pair) for each in problems)


@pytest.mark.parametrize(
    ("chip", "uses_ck", "conventions"),
    [
        ("gfx90a:sramecc+:xnack-", False, Conventions(flushes_fp16=True)),
        ("gfx90a", True, Conventions(flushes_fp16=True, truncates_bf16=True)),
        ("gfx942", True, Conventions(truncates_bf16=True)),
        ("gfx942", False, Conventions()),
        ("gfx1201", True, Conventions()),
    ],
)
def test_a_platforms_arithmetic_applies_by_itself_and_is_reported(monkeypatch, chip, uses_ck, conventions):
    monkeypatch.setattr(torch.version, "hip", "7.14")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=chip, name="x")
    )
    monkeypatch.setattr(environment, "uses_ck", lambda: uses_ck)
    assert environment.with_platform_rounding(Conventions(), GPU) == conventions
    assert environment.with_platform_rounding(Conventions(), CPU) == Conventions()
    run = make_run(details=environment.describe_environment(GPU).details)
    said = " ".join(review(run).context())
    assert ("flush" in said, "truncates" in said) == (conventions.flushes_fp16, conventions.truncates_bf16)


@pytest.mark.parametrize(
    "case_id",
    [
        "bf16-b2-h8-lq256-lk128-d64-values:offset-dropout:0.1",
        "bf16-b1-h2-lq64-lk64-d32-values:offset-dropout:0.15",
        "fp16-b1-h1-lq129-lk127-d16-scale:1-dropout:0.25-grad:v-qrep:l-dorep:bhld",
    ],
)
def test_dropouts_factor_may_be_rounded_and_each_weight_rounded_again(case_id):
    assert check_here(Tiled(rounds_dropout=True), **Case.from_id(case_id).axes()).findings == []


@pytest.mark.parametrize(("rate", "excess"), [(0.1, 0.008), (0.5, 0.004)])
def test_a_dropout_factor_that_is_off_by_more_than_its_rounding_fails(rate, excess):
    """bf16 holds 1 / 0.9 to within 0.16%, and 1 / 0.5 exactly."""

    class TooLarge(Tiled):
        def keep(self, call):
            return super().keep(call) * (1 + excess)

    axes = {"dtype": "bf16", "heads": 8, "q_len": 128, "kv_len": 64, "head_dim": 64, "values": "offset"}
    assert [each.kind for each in check_here(TooLarge(), dropout=rate, **axes).findings] == ["bias"]


def test_nan_under_dropout_is_not_taken_for_a_wrong_rate_or_scale():
    found = check_here(lambda *tensors, **options: Tiled()(*tensors, **options) * torch.nan, dropout=0.25, q_len=64)
    assert {each.kind for each in found.findings} == {"nonfinite"}
