"""Each kernel here is wrong only on one ordinary kind of call, which a suite must reach early."""

import functools
import itertools

import pytest
import torch

from builders import check_here
from sample_kernels import correct
from sdpa_cases import Case, suite
from sdpa_cases.generate.model_calls import model_call_rows, model_call_space
from sdpa_harness import packed
from sdpa_harness.libraries.pytorch import compiled_attention
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest.paged import Paged

cases_of = functools.cache(suite)


def catches(kernel, cases):
    return any(check_here(kernel, **case.axes()).status == "fail" for case in cases)


def whole_tiles(dtype, length, causal):
    def applies(q, k, v, is_causal):
        is_plain = q.shape == k.shape and all(each.is_contiguous() and each.requires_grad for each in (q, k, v))
        return is_plain and (q.dtype, q.shape[2], is_causal) == (dtype, length, causal)

    return applies


def all_misaligned(q, k, v, is_causal):
    return q.dtype == torch.float32 and all(each.data_ptr() % 16 for each in (q, k, v))


@pytest.mark.parametrize(
    ("name", "q_len", "applies"),
    [
        ("smoke", 128, whole_tiles(torch.float16, 128, False)),
        ("smoke", 64, whole_tiles(torch.bfloat16, 64, True)),
        ("pr", 256, whole_tiles(torch.float16, 256, False)),
        ("pr", 2048, whole_tiles(torch.bfloat16, 2048, True)),
        ("smoke", 1, lambda q, k, v, is_causal: (q.shape[1], k.shape[1]) == (10, 2)),
        ("smoke", 1, lambda q, k, v, is_causal: (q.shape[1], k.shape[1]) == (28, 4)),
        ("smoke", 64, all_misaligned),
    ],
)
def test_a_suite_reaches_a_plain_call(name, q_len, applies):
    def kernel(query, key, value, is_causal=False, enable_gqa=False):
        out = correct(query, key, value, is_causal=is_causal)
        return out + applies(query, key, value, is_causal)

    cases = [case for case in cases_of(name) if case.problem.q_len == q_len and case.problem.mask == "none"]
    assert catches(kernel, reversed(cases) if name == "pr" else cases)


class _WrongWhere(Paged):
    def __init__(self, applies):
        self.applies = applies

    def __call__(self, query, key, value, out, batch):
        super().__call__(query, key, value, out, batch)
        if key.dim() == 4 and self.applies(query, key, value):
            out *= 1.5


def shares_a_buffer(key, value):
    return key.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "applies",
    [
        lambda q, k, v: shares_a_buffer(k, v) and k.stride(0) == 2 * k[0].numel() and k[0].is_contiguous(),
        lambda q, k, v: shares_a_buffer(k, v) and v.storage_offset() - k.storage_offset() == k.shape[3],
        lambda q, k, v: k.transpose(1, 2).is_contiguous(),
        lambda q, k, v: k.isnan().any(),
        lambda q, k, v: k.shape[1] == 32 and k.storage_offset() + k.numel() == k.untyped_storage().nbytes() // 2,
        lambda q, k, v: v.dtype == torch.bfloat16 and v.abs().max() > 2**16,
    ],
    ids=["interleaved", "shared rows", "heads first", "NaN in unused slots", "fenced blocks of 32", "wide bf16"],
)
def test_the_first_ten_cases_of_decode_reach_a_real_cache(applies):
    assert catches(packed()(_WrongWhere(applies)), cases_of("decode")[:10])
    assert not catches(packed()(Paged()), cases_of("decode")[:10])


def test_pr_has_every_pair_and_most_triples_of_what_models_call():
    space, rows = model_call_space(), model_call_rows(cases_of("pr"))
    assert not space.uncovered(rows, 2).any()
    assert space.count(space.uncovered(rows, 3)) <= 0.15 * space.count(space.uncovered([], 3))


@pytest.mark.parametrize("declaration", ["packed()", "packed(block_sizes=[32])"])
def test_under_a_time_limit_a_long_case_waits_for_all_short_ones(tmp_path, monkeypatch, declaration):
    (tmp_path / "theirs.py").write_text(f"import sdpa_harness\n@sdpa_harness.{declaration}\ndef attention(*_): pass")
    monkeypatch.chdir(tmp_path)
    session = Session(Request(suite="decode", backends=["theirs:attention"], minutes=1))
    try:
        declined = session.backends["theirs:attention"].declined
        taken = [check.case.problem for check in session.plan.checks if check.case.id not in declined]
    finally:
        session.close()
    assert taken[0].requests == "1x20"
    assert any(problem.unused == "nan" for problem in taken[:10])
    after_the_longest = itertools.dropwhile(lambda problem: problem.kv_len < 33000, taken)
    assert min(problem.kv_len for problem in after_the_longest) > 1000


def test_compiled_has_half_precision_training_and_real_head_dims():
    plain = [case.problem for case in cases_of("compiled") if not case.problem.features]
    assert Case.from_id("bf16-b1-h2-lq64-lk64-d64-causal-grad:qkv").problem in plain
    assert any((each.head_dim, each.q_len) == (128, 256) for each in plain)
    assert any("m" in each.grads for each in plain)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dynamic", "autotune"])
def test_compiled_catches_a_compiler_that_is_wrong_in_one_mode(monkeypatch, mode):
    def compile_fx(graph, examples, config_patches):
        is_dynamic = any(isinstance(each, torch.SymInt) for each in examples)
        is_wrong = is_dynamic if mode == "dynamic" else bool(config_patches and config_patches["max_autotune"])
        return lambda *args: [each + is_wrong for each in graph(*args)]

    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", compile_fx)
    monkeypatch.setattr(compiled_attention, "_cached", functools.cache(compiled_attention._cached.__wrapped__))
    cases = [case for case in cases_of("compiled") if case.problem.head_dim == 64 and case.problem.causal]
    results = {case: check_here("compiled", **case.axes()).status for case in cases}
    assert {case.problem.compile_mode for case, status in results.items() if status == "fail"} == {mode}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["broadcast", "reused"])
def test_compiled_catches_a_flex_that_is_wrong_on_a_shared_block_mask(monkeypatch, fault):
    real, batches = compiled_attention.flex_attention, {}

    def flex_attention(query, key, value, score_mod, blocks, *options):
        first_batch = batches.setdefault(id(blocks), (blocks, len(query)))[1]
        is_wrong = blocks.shape[0] < len(query) if fault == "broadcast" else first_batch != len(query)
        return real(query, key, value, score_mod, blocks, *options) + is_wrong

    cases = [case for case in cases_of("compiled") if case.problem.block_mask != "full" and not case.problem.grads]
    assert {check_here("flex-eager", **case.axes()).status for case in cases} == {"pass"}
    monkeypatch.setattr(compiled_attention, "flex_attention", flex_attention)
    assert catches("flex-eager", cases)
