import itertools

import pytest
import torch

from builders import accept, check_here, judge, kinds, make_result, make_run, review
from sample_kernels import correct
from sdpa_cases import Case, CaseError, suite
from sdpa_harness import packed, supports
from sdpa_harness.results.judge import Change
from sdpa_harness.selftest.paged import Paged

BACKWARD = {"same_bits": "backward", "grads": "qkv"}
PROMPT = {"batch": 1, "q_len": 16, "causal": True}
COMPARISONS = {
    "batch": ({"same_bits": "batch"}, lambda q, k, mask: len(q) == 1),
    "mask": ({"same_bits": "padded", "mask": "padding", "mask_shape": "b11k"}, lambda q, k, mask: mask is None),
    "tokens": ({"same_bits": "padded", **PROMPT}, lambda q, k, mask: k.shape[2] < 16),
    "decode": ({"same_bits": "decode", **PROMPT}, lambda q, k, mask: q.shape[2] == 1),
}


def one_step_up(tensor):
    return tensor + (tensor.detach().nextafter(2 * tensor.detach()) - tensor.detach())


def invariant_unless(differs):
    """Rounding from float64 hides the order of the sums."""

    def kernel(query, key, value, attn_mask=None, is_causal=False):
        out = correct(query.double(), key.double(), value.double(), attn_mask, is_causal=is_causal).to(query.dtype)
        return one_step_up(out) if differs(query, key, attn_mask) else out

    return kernel


@pytest.mark.parametrize("name", COMPARISONS)
def test_other_bits_are_recorded_and_fail_only_a_kernel_that_has_promised_the_same(name):
    axes, differs = COMPARISONS[name]
    promised = supports(batch_invariant=True)
    same = check_here(promised(invariant_unless(lambda *_: False)), **axes)
    silent, broken = (
        check_here(invariant_unless(differs), **axes),
        check_here(promised(invariant_unless(differs)), **axes),
    )
    assert (same.status, same.same_bits) == ("pass", True)
    assert (silent.status, silent.same_bits) == ("pass", False)
    assert (kinds(broken), broken.same_bits) == ({("not_batch_invariant", "out")}, False)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("splits_alone", "status"), [(4, "pass"), (16, "fail")])
def test_half_precision_does_not_hide_another_split_of_the_keys(dtype, splits_alone, status):
    @supports(batch_invariant=True)
    def kernel(query, key, value):
        weights = (query.double() @ key.double().mT / 8).softmax(-1)
        splits = splits_alone if len(query) == 1 else 4
        parts = zip(weights.chunk(splits, -1), value.double().chunk(splits, -2), strict=True)
        return sum((each @ values).float() for each, values in parts).to(query.dtype)

    result = check_here(kernel, dtype=dtype, batch=4, heads=2, q_len=1, kv_len=1100, head_dim=64, same_bits="batch")
    assert result.status == status


@pytest.mark.parametrize(("vary", "status"), [(one_step_up, "pass"), (lambda out: out + 0.01, "fail")])
def test_a_kernel_that_promises_nothing_may_vary_its_output_within_the_budget(vary, status):
    calls = itertools.count()

    @supports(deterministic=False)
    def kernel(query, key, value):
        out = correct(query, key, value)
        return vary(out) if next(calls) % 2 else out

    assert check_here(kernel).status == status


@pytest.mark.parametrize("is_invariant", [True, False])
def test_the_default_run_holds_the_promise_to_a_batch_that_fills_a_gpu(cli, tmp_path, is_invariant):
    (tmp_path / "promised.py").write_text(f"""
import sdpa_harness

@sdpa_harness.supports(batch_invariant=True, dtypes=["bf16"])
def attention(query, key, value):
    weights = (query.double() @ key.double().mT * query.shape[-1] ** -0.5).softmax(-1)
    splits = 8 if {is_invariant} or query.shape[0] * query.shape[1] < 108 else 1
    parts = zip(weights.chunk(splits, -1), value.double().chunk(splits, -2))
    return sum((each @ values).float() for each, values in parts).to(query.dtype)
""")
    done = cli("run", "--backend=promised:attention", "--where=same_bits=batch")
    assert (done.returncode, "not batch invariant" in done.stdout) == (1 - is_invariant, not is_invariant), done.stdout


def varying_backward(is_careful):
    calls = itertools.count()

    def kernel(query, key, value, deterministic=False):
        if query.requires_grad and not is_careful(deterministic) and next(calls) % 2:
            query = query.view_as(query)
            query.register_hook(one_step_up)
        return correct(query, key, value)

    return kernel


def refuses(deterministic):
    if deterministic:
        raise RuntimeError("it has no deterministic implementation")


@pytest.mark.parametrize(
    ("kernel", "status", "same_bits"),
    [
        (varying_backward(lambda deterministic: deterministic), "pass", True),
        (varying_backward(lambda deterministic: False), "fail", False),
        (supports(deterministic=False)(varying_backward(lambda deterministic: False)), "pass", False),
        (varying_backward(refuses), "pass", None),
        ("cpu", "pass", True),
    ],
)
def test_accepting_strict_mode_is_a_promise(kernel, status, same_bits):
    result = check_here(kernel, **BACKWARD)
    assert (result.status, result.same_bits) == (status, same_bits)
    assert not torch.are_deterministic_algorithms_enabled()


def test_flash_attns_signature_includes_its_switch_for_determinism():
    kernel = varying_backward(lambda deterministic: deterministic)

    @supports(signature="flash_attn", dim_order="bhsd")
    def wrapper(*tensors, **options):
        return kernel(*tensors, options.get("deterministic", False))

    result = check_here(wrapper, **BACKWARD)
    assert (result.status, result.same_bits) == ("pass", True)


@pytest.mark.parametrize(
    ("axes", "is_malformed"),
    [
        ({"same_bits": "batch"}, lambda query: True),
        ({"same_bits": "batch"}, lambda query: len(query) == 1),
        (BACKWARD, lambda query: torch.get_deterministic_debug_mode() == 2),
    ],
)
def test_a_malformed_output_fails_in_any_of_the_calls(axes, is_malformed):
    def kernel(query, key, value):
        return correct(query, key, value).to(torch.float64 if is_malformed(query) else query.dtype)

    result = check_here(kernel, **axes)
    assert (result.status, kinds(result)) == ("fail", {("dtype", "out")})


def test_the_path_of_strict_mode_is_judged():
    def kernel(query, key, value, deterministic=False):
        return correct(query, key, value + deterministic * (value - value.detach()))

    assert "in strict deterministic mode: dv" in check_here(kernel, **BACKWARD).findings[0].message


def test_a_kernel_that_does_not_decode_gives_no_answer():
    kernel = supports(equal_lengths=True, batch_invariant=True)(invariant_unless(lambda *_: False))
    result = check_here(kernel, same_bits="decode", **PROMPT)
    assert (result.status, result.same_bits) == ("pass", None)


class _SplitsByTheLongest(Paged):
    def __call__(self, query, key, value, out, batch):
        super().__call__(query, key, value, out, batch)
        out.copy_(one_step_up(out) if batch.max_keys > 30 else out)


@pytest.mark.parametrize(
    "axes",
    [{"same_bits": "batch", "requests": "1x40.1x20"}, {"same_bits": "padded", "requests": "1x20", "host_excess": 20}],
)
def test_packed_requests_are_compared_too(axes):
    assert check_here(packed()(Paged()), block=16, **axes).same_bits is True
    assert check_here(packed()(_SplitsByTheLongest()), block=16, **axes).same_bits is False


@pytest.mark.parametrize("name", ["smoke", "decode"])
def test_a_suite_asks_all_four_questions_at_lengths_that_kernels_split(name):
    asked = {case.problem.same_bits for case in suite(name) if case.problem.kv_len > 256}
    assert asked == {"none", "backward", "batch", "padded", "decode"}


@pytest.mark.parametrize(
    "axes", [{"same_bits": "backward"}, {"same_bits": "batch", "batch": 1}, {"same_bits": "decode"}]
)
def test_a_case_that_cannot_answer_is_refused(axes):
    with pytest.raises(CaseError, match=r"same_bits \w+ needs"):
        Case.of(**axes)


def test_the_table_is_reported_and_kept_in_the_baseline(tmp_path):
    backward, batch = Case.of(**BACKWARD).id, Case.of(same_bits="batch").id

    def run(is_invariant):
        answers = [make_result(case=backward, same_bits=True), make_result(case=batch, same_bits=is_invariant)]
        return make_run(*answers, make_result(case=batch, backend="math", same_bits=True))

    (table,) = [each for each in review(run(False)).sections if each.title.startswith("Determinism")]
    assert table.rows == [["cpu", "yes", "no (fp32)", "-", "-"], ["math", "-", "yes", "-", "-"]]
    judgement = judge(run(False), accept(run(True), tmp_path))
    assert (judgement.changes, judgement.outcome.exit_code) == ({Change.DETERMINISM: 1}, 0)
