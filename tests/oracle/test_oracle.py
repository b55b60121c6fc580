import math

import pytest
import torch
from hypothesis import given

import sample_kernels
from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases import Case
from sdpa_cases.axes import DTYPES
from sdpa_harness import supports
from sdpa_harness.errors import HarnessFault
from sdpa_harness.oracle import reference
from sdpa_harness.oracle.budget import expect
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation, math_outputs
from strategies import cases

CPU = torch.device("cpu")
PADDED = {"mask": "dead_rows", "mask_type": "additive", "mask_fill": "min", "grads": "qkv"}


def expected(problem):
    return Oracle(problem, CPU).expectation(Interpretation(Conventions())).tensors


@given(cases().filter(lambda case: case.problem.mask_fill in ("-inf", "-1e4")))
def test_the_reference_is_torch_math_in_float64(case):
    ours = expected(case.problem)
    for name, theirs in math_outputs(case.problem, CPU).items():
        torch.testing.assert_close(ours[name].value, theirs, rtol=1e-9, atol=1e-9)


def test_blocks_of_rows_change_nothing(monkeypatch):
    problem = Case.of(dtype="bf16", heads=4, kv_heads=2, q_len=23, causal=True, grads="qkv").problem
    whole = expected(problem)
    monkeypatch.setattr(reference, "SCORES_PER_BLOCK", 900)
    for name in ("out", "dq", "dk", "dv"):
        blocked = expected(problem)[name]
        torch.testing.assert_close(blocked.value, whole[name].value)
        torch.testing.assert_close(blocked.budget, whole[name].budget, rtol=1e-9, atol=0)


def test_a_wrong_reference_is_a_fault_of_the_harness(monkeypatch):
    monkeypatch.setattr(reference.Rows, "_masked", lambda self, logits: logits)
    with pytest.raises(HarnessFault, match="disagree"):
        Oracle(Case.of(causal=True).problem, CPU).check_reference()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_reference_is_held_to_the_budget_of_float64(monkeypatch, dtype):
    masked = reference.Rows._masked
    monkeypatch.setattr(reference.Rows, "_masked", lambda self, logits: masked(self, logits * (1 + 1e-9)))
    with pytest.raises(HarnessFault, match="disagree"):
        Oracle(Case.of(dtype=dtype).problem, CPU).check_reference()


@given(cases())
def test_a_correct_kernel_passes(case):
    assert check_here(correct, **case.axes()).findings == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_failure_names_the_element(dtype):
    def one_wrong_element(query, key, value):
        out = correct(query, key, value)
        out[1, 2, 3, 4] += 800 * torch.finfo(out.dtype).eps
        return out

    finding = check_here(one_wrong_element, dtype=dtype).findings[0]
    assert (finding.kind, finding.tensor, finding.index) == ("mismatch", "out", (1, 2, 3, 4))
    assert finding.found > finding.expected
    assert finding.ratio > 1
    assert "out[1, 2, 3, 4] is" in finding.message


@pytest.mark.parametrize(("wrong", "words"), [(math.nan, "NaN"), (-math.inf, "-inf")])
def test_the_message_of_a_nonfinite_element_names_no_budget(wrong, words):
    def kernel(query, key, value):
        return torch.tensor([wrong, 1]).view(1, 1, 1, 2)

    message = check_here(kernel, batch=1, heads=1, q_len=1, kv_len=1, head_dim=2).findings[0].message
    assert message.startswith(f"out[0, 0, 0, 0] is {words}; expected ")
    assert "budget" not in message


@pytest.mark.parametrize("tensor", "qkv")
def test_each_gradient_is_judged_for_itself(tensor):
    def skews_gradient(query, key, value):
        given = {"q": query, "k": key, "v": value}
        given[tensor] = given[tensor] + (given[tensor] - given[tensor].detach()) / 10
        return correct(*given.values())

    assert {name for _, name in kinds(check_here(skews_gradient, dtype="fp16", grads="qkv"))} == {f"d{tensor}"}


@pytest.mark.parametrize(
    ("corrupt", "kind"),
    [
        (lambda out: out * math.nan, "nonfinite"),
        (lambda out: out * math.inf, "nonfinite"),
        (lambda out: out.transpose(1, 2), "shape"),
        (lambda out: out.double(), "dtype"),
        (lambda out: out.to("meta"), "device"),
        (lambda out: (out, None), "type"),
        (lambda out: None, "type"),
        (lambda out: out.to_sparse(), "type"),
    ],
)
def test_malformed_outputs_fail(corrupt, kind):
    result = check_here(lambda *tensors: corrupt(correct(*tensors)))
    assert (result.status, kinds(result)) == ("fail", {(kind, "out")})


def zeros_for_padding(query, key, value, attn_mask):
    return correct(query, key, value, attn_mask.masked_fill(attn_mask == torch.finfo(attn_mask.dtype).min, -math.inf))


def test_padding_rows_may_be_the_mean_or_zeros():
    results = [check_here(kernel, **PADDED) for kernel in (correct, zeros_for_padding)]
    assert [(result.status, result.padding_rows) for result in results] == [("pass", "mean"), ("pass", "zeros")]


def test_gradients_must_follow_the_forward_on_padding_rows():
    def mixed(query, key, value, attn_mask):
        mean, zeros = correct(query, key, value, attn_mask), zeros_for_padding(query, key, value, attn_mask)
        return mean.detach() + (zeros - zeros.detach())

    assert ("mismatch", "dv") in kinds(check_here(mixed, **PADDED))


@pytest.mark.parametrize("fill", ["min", "-1e9"])
def test_padding_rows_do_not_widen_the_budget(fill):
    def garbage_in_padding_rows(query, key, value, attn_mask):
        return correct(query, key, value, attn_mask) + 1e-3 * (attn_mask.amax(-1, keepdim=True) < -1e8)

    assert kinds(check_here(garbage_in_padding_rows, **{**PADDED, "mask_fill": fill})) == {("mismatch", "out")}


def test_a_declared_causal_alignment_is_the_one_judged():
    axes = {"q_len": 5, "kv_len": 9, "causal": True, "grads": "qkv"}
    assert check_here(sample_kernels.bottom_right, **axes).status == "pass"
    assert check_here(lambda *args, **kwargs: sample_kernels.bottom_right(*args, **kwargs), **axes).status == "fail"


@pytest.mark.parametrize(("convention", "fill"), [("mean", -1e30), ("undefined", -math.inf)])
def test_declared_empty_rows_are_the_ones_judged(convention, fill):
    def naive(query, key, value, attn_mask):
        return (query @ key.mT / 4).masked_fill(~attn_mask, fill).softmax(-1) @ value

    assert check_here(naive, mask="dead_rows", grads="qkv").status == "fail"
    assert check_here(supports(empty_rows=convention)(naive), mask="dead_rows", grads="qkv").status == "pass"


@pytest.mark.parametrize("axes", [{"causal": True}, {"mask": "holes"}, {**PADDED, "grads": "qkvm"}])
def test_the_reference_and_budget_stay_on_one_device(axes, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: True)  # a meta tensor has no value to give
    operands = reference.Operands(Case.of(**{"grads": "qkv", **axes}).problem, torch.device("meta"))
    tensors = expect(operands, Interpretation(Conventions())).tensors
    assert {each.budget.device.type for each in tensors.values()} == {"meta"}
