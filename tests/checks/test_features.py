import functools

import pytest
import torch

from builders import check_here, kinds
from feature_kernels import bottom_right, top_left
from sample_kernels import correct
from sdpa_cases import Case, CaseError, suite
from sdpa_harness import packed, supports
from sdpa_harness.backends import CallResult, Declined
from sdpa_harness.backends.declarations import named_features
from sdpa_harness.backends.user import UserBackend
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.selftest.planted import declared
from sdpa_harness.selftest.variants import FEATURE_VARIANTS

ALL = {"left": 5, "right": 2, "softcap": 1.5, "alibi": True, "sinks": True, "lse": True}
REQUESTS = {"requests": "5x20.0x9.1x33", "causal": True, "heads": 4, "kv_heads": 2, "pad_tokens": 2}


def recording(seen):
    def kernel(query, key, value, window_size=None, softcap=None, alibi_slopes=None, sinks=None, return_lse=None):
        seen.append((window_size, softcap, alibi_slopes, sinks, return_lse))
        raise NotImplementedError

    return kernel


@pytest.mark.parametrize("kernel", [top_left, bottom_right])
@pytest.mark.parametrize("sizes", [{"q_len": 9, "kv_len": 30}, {"q_len": 30, "kv_len": 9}, {"q_len": 1, "kv_len": 70}])
@pytest.mark.parametrize("dtype", ["bf16", "fp64"])
def test_a_kernel_written_from_the_manual_passes_with_all_features(kernel, sizes, dtype):
    result = check_here(kernel, dtype=dtype, heads=4, kv_heads=2, grads="qkvs", **sizes, **ALL)
    assert (result.status, result.findings) == ("pass", [])


@pytest.mark.parametrize("feature", [{"left": 5}, {"right": 2}, {"alibi": True}])
def test_positions_follow_the_declared_corner(feature):
    misdeclared = supports(causal="top_left")(functools.partial(bottom_right))
    assert check_here(misdeclared, q_len=9, kv_len=30, **feature).status == "fail"
    assert check_here(misdeclared, q_len=30, kv_len=30, **feature).status == "pass"


def test_the_keywords_have_their_documented_forms():
    seen, case = [], Case.of(dtype="fp16", grads="qs", **ALL | {"right": -1})
    with pytest.raises(Declined):
        UserBackend(recording(seen)).run(case.problem, case.inputs(), None, CallResult(), interleave=False)
    ((window, softcap, slopes, sinks, return_lse),) = seen
    assert (window, softcap, return_lse) == ((5, -1), 1.5, True)
    assert [(each.shape, each.dtype) for each in (slopes, sinks)] == [((3,), torch.float32)] * 2
    assert (slopes.requires_grad, sinks.requires_grad) == (False, True)


@pytest.mark.parametrize(
    ("axis", "keyword"),
    [
        ("left", "window_size"),
        ("softcap", "softcap"),
        ("alibi", "alibi_slopes"),
        ("sinks", "sinks"),
        ("lse", "return_lse"),
    ],
)
def test_a_kernel_that_does_not_name_a_keyword_never_gets_it(axis, keyword):
    result = check_here(correct, **{axis: ALL[axis]})
    assert (result.status, result.reason) == ("unsupported", f"has no parameter {keyword}")


def test_a_signature_is_read_through_decorators_partials_and_modules():
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, *, softcap=0.0): ...

    def kernel(query, key, value, softcap=0.0, **options): ...

    for wrapped in (torch.no_grad()(kernel), functools.partial(kernel, scale=1), Layer()):
        assert named_features(wrapped) == ("softcap",)


@pytest.mark.parametrize(
    ("corrupt", "found"),
    [
        (lambda out, lse: out, {("type", "lse")}),
        (lambda out, lse: (out, lse.half()), {("dtype", "lse")}),
        (lambda out, lse: (out, lse.transpose(1, 2)), {("shape", "lse")}),
        (lambda out, lse: (out, lse + 0.01), {("mismatch", "lse")}),
        (lambda out, lse: (out, lse.nan_to_num(neginf=0)), {("mismatch", "lse")}),
        (lambda out, lse: (out, lse.nan_to_num(neginf=torch.nan)), {("nonfinite", "lse")}),
        (lambda out, lse: (out, lse.nan_to_num(neginf=torch.inf)), set()),
        (lambda out, lse: (out, lse.nan_to_num(neginf=-1e30)), set()),
    ],
)
def test_the_log_sum_exp_is_judged_and_an_empty_row_may_be_marked_in_any_usual_way(corrupt, found):
    def kernel(query, key, value, attn_mask, return_lse):
        return corrupt(*top_left(query, key, value, attn_mask, return_lse=True))

    assert kinds(check_here(kernel, dtype="fp16", mask="dead_rows", lse=True)) == found


def test_sinks_without_a_gradient_fail_unless_that_is_declared():
    def kernel(query, key, value, sinks):
        return top_left(query, key, value, sinks=sinks.detach())

    assert kinds(check_here(kernel, sinks=True, grads="qs")) == {("mismatch", "dsinks")}
    assert check_here(supports(sink_gradient=False)(kernel), sinks=True, grads="qs").status == "unsupported"


def test_a_write_to_the_sinks_is_seen():
    def kernel(query, key, value, sinks):
        return top_left(query, key, value, sinks=sinks.mul_(2) / 2)

    assert kinds(check_here(kernel, sinks=True)) == {("input_changed", "sinks")}


@pytest.mark.parametrize("guard", ["rescue-rows", "repeat-kv", "fold-scale"])
def test_a_guard_keeps_the_features(guard):
    axes = {"heads": 4, "kv_heads": 2, "scale": 0.3, "mask": "dead_rows", "grads": "qkvs"}
    assert check_here(bottom_right, guard, **axes, **ALL).status == "pass"


def test_the_suite_has_each_feature_with_each_other_in_each_context():
    problems = [case.problem for case in suite("features") if not case.problem.is_packed]
    features = [lambda p: p.left >= 0, lambda p: p.softcap, lambda p: p.alibi, lambda p: p.sinks, lambda p: p.lse]
    contexts = [
        lambda p: p.causal and p.q_len < p.kv_len,
        lambda p: p.mask != "none",
        lambda p: p.kv_heads < p.heads,
        lambda p: p.q_len == 1,
        lambda p: p.grads,
    ]
    for one in features:
        for other in features:
            for context in contexts[1:] if one is not other else contexts:
                assert any(one(each) and other(each) and context(each) for each in problems)


@pytest.mark.parametrize(
    "axes",
    [
        {"sinks": True, "alibi": True, "lse": True, "left": 4, "block": 16, "flattened": True},
        {"fp8_cache": True, "block": 16, "dtype": "bf16", "unused": "nan"},
        {"grads": "qkvs", "sinks": True, "softcap": 2.0, "dtype": "fp16"},
    ],
)
def test_a_packed_kernel_gets_only_what_it_names_or_declares(axes):
    @packed()
    def released(query, key, value, out, batch, **options):
        raise AssertionError("it must not be called")

    assert check_here(packed(backward=True)(Paged()), **REQUESTS | axes).status == "pass"
    assert check_here(released, **REQUESTS | axes).status == "unsupported"


def test_the_keys_of_a_request_with_no_query_get_no_gradient():
    @packed(backward=True)
    def kernel(query, key, value, out, batch):
        if key.requires_grad:
            key.register_hook(lambda gradient: gradient.masked_fill(gradient == 0, 1))
        Paged().prepare(batch)
        Paged()(query, key, value, out, batch)

    (finding,) = check_here(kernel, **REQUESTS, grads="qkv").findings
    assert (finding.tensor, finding.index[0]) == ("dk", 1)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"grads": "s"}, "needs sinks"),
        ({"head_dim": 0}, "needs a v_dim"),
        ({"fp8_cache": True}, "needs requests"),
        (REQUESTS | {"far": 31}, "needs a block size"),
        (REQUESTS | {"grads": "q", "block": 16}, "no cache"),
    ],
)
def test_axes_that_do_not_go_together_are_refused(axes, message):
    with pytest.raises(CaseError, match=message):
        Case.of(**axes)


@pytest.mark.parametrize(
    "case_id",
    [
        "bf16-b1-h1-lq55-lk91-d1-values:negative_overflow-causal-sinks",
        "bf16-b1-h1-lq3-lk31-d24-values:negative_overflow-causal-left1-sinks",
    ],
)
@pytest.mark.parametrize("kernel", [bottom_right, FEATURE_VARIANTS["features-exp2-prescaled-q"]])
def test_a_sink_that_takes_nearly_all_weight_raises_no_false_alarm(case_id, kernel):
    assert check_here(kernel, **Case.from_id(case_id).axes()).findings == []


@pytest.mark.parametrize(
    "case_id",
    [
        "bf16-b1-h6-hkv3-lq5-lk6-d8-values:overflow-causal-left0-alibi-sinks-lse-seed684410",
        "bf16-b1-h12-hkv3-lq116-lk1-d24-values:overflow-sinks-seed216903",
    ],
)
@pytest.mark.parametrize("variant", FEATURE_VARIANTS)
def test_a_near_tie_of_large_logits_with_a_sink_may_go_either_way(case_id, variant):
    result = check_here(declared(FEATURE_VARIANTS[variant]), **Case.from_id(case_id).axes())
    assert (result.status, result.findings) == ("pass", [])


@pytest.mark.parametrize(("fp8_cache", "found"), [(True, set()), (False, {("nan_lost", "out")})])
def test_only_an_fp8_cache_may_read_nan_as_a_number(fp8_cache, found):
    class ReadsNanAs480(Paged):
        def read(self, cache, batch, row, keys):
            return super().read(cache, batch, row, keys).float().nan_to_num(480)

    result = check_here(packed()(ReadsNanAs480()), **REQUESTS, fp8_cache=fp8_cache, block=16, dtype="fp16")
    assert set(kinds(result)) == found
