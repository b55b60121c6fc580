import itertools

import pytest

from sdpa_cases import Case, CaseError, grid, suite
from sdpa_cases.axes import TENSORS
from sdpa_cases.facts import FACTS
from sdpa_cases.generate import random_case, random_cases
from sdpa_cases.generate.factors import row_of
from sdpa_cases.selection import CASE_AXES, matching, parse_condition
from sdpa_harness.diagnose.trigger import shared_conditions

SHARED_KV = {
    "q_len": 65,
    "kv_len": 99,
    "k_repeats": "h",
    "v_repeats": "h",
    "k_layout": "expanded",
    "v_layout": "expanded",
}


@pytest.fixture(scope="module")
def drawn():
    return [random_case(7, number) for number in range(700)]


@pytest.mark.parametrize(
    ("fact", "has_it", "lacks_it"),
    [
        ("empty_rows", {"mask": "dead_rows"}, {"mask": "dead_rows", "mask_type": "additive", "mask_fill": "min"}),
        ("empty_rows", {"mask": "lower_right", "kv_len": 16}, {"mask": "lower_right", "kv_len": 17}),
        ("rows_overlap", {"v_layout": "overlapping"}, {"v_layout": "swapped"}),
        ("backward_of_sliding_rows", {"k_layout": "overlapping", "grads": "q"}, {"k_layout": "overlapping"}),
        ("unaligned_input", {"v_layout": "odd_rows"}, {"v_layout": "aligned16"}),
        ("unaligned_input", {"mask": "all", "mask_type": "additive", "mask_layout": "misaligned"}, {"mask": "all"}),
        ("unaligned_input", {"grads": "q", "grad_out_layout": "misaligned"}, {"grads": "q"}),
        ("misaligned", {"k_layout": "misaligned"}, {"mask": "all", "mask_layout": "misaligned"}),
        ("misaligned", {"q_layout": "odd_rows"}, {"q_layout": "odd_rows", "head_dim": 5}),
        ("misaligned_v", {"v_layout": "odd_rows"}, {"k_layout": "odd_rows"}),
        ("misaligned_batch_stride", {"k_layout": "817x272x16x1"}, {"k_layout": "817x272x16x1", "batch": 1}),
        ("misaligned_forward", {"k_layout": "misaligned"}, {"grads": "q", "grad_out_layout": "misaligned"}),
        ("lone_row_on_shared_kv", {**SHARED_KV, "causal": True}, {**SHARED_KV, "causal": True, "q_len": 33}),
        ("lone_row_on_shared_kv", {**SHARED_KV, "mask": "holes"}, {**SHARED_KV, "mask": "holes", "q_len": 1}),
        ("large_scores", {"mask": "dead_rows"}, {"mask": "holes"}),
        ("mask_broadcasts_keys", {"mask": "all", "mask_shape": "q1"}, {"mask": "all", "mask_shape": "1k"}),
        ("k_head_stride_0", SHARED_KV, {**SHARED_KV, "heads": 1}),
        ("mask_contiguous", {"mask": "all", "mask_shape": "k"}, {}),
        ("full_last_block", {"requests": "1x32.1x5", "block": 16}, {"requests": "1x32.1x5"}),
        ("earlier_call_other_scale", {"after": Case.of(scale=1)}, {"after": Case.of(scale=0.25)}),
    ],
)
def test_a_fact_tells_two_cases_apart(fact, has_it, lacks_it):
    assert (FACTS[fact](Case.of(**has_it)), FACTS[fact](Case.of(**lacks_it))) == (True, False)


def test_no_fact_has_the_name_of_an_axis():
    assert not FACTS.keys() & CASE_AXES.keys()


@pytest.mark.parametrize(
    ("where", "phrases", "lengths"),
    [
        ("kv_len=129..", ["Lk > 128"], [129, 256, 257]),
        ("kv_len%128=1 and kv_len=..256", ["Lk % 128 = 1", "Lk < 257"], [1, 129]),
        ("kv_len%128=1..", ["Lk % 128 != 0"], [1, 129, 257]),
        ("q_len*kv_len=1024..", ["Lq * Lk > 1023"], [256, 257]),
        ("more_queries_than_keys=true and dtype=fp32,bf16", ["Lq > Lk", "dtype bf16 or fp32"], [1]),
    ],
)
def test_a_condition_selects_what_its_phrase_says(where, phrases, lengths):
    assert matching(grid(q_len=4, kv_len=[1, 128, 129, 256, 257]), [where]) == grid(q_len=4, kv_len=lengths)
    assert [parse_condition(part).phrase for part in where.split(" and ")] == phrases


@pytest.mark.parametrize("where", ["gqa", "gqa=often", "gqa=false..true", "dtype%2=0", "kv_len%0=0", "gqa=true and"])
def test_a_malformed_condition_is_refused(where):
    with pytest.raises(CaseError):
        matching([], [where])


def test_all_that_a_trigger_can_name_selects_the_cases_that_it_came_from(drawn):
    cases = [*drawn[:150], *suite("decode")[::40], *suite("onnx")[::60], *suite("models")[::60]]
    for group in (cases[start : start + 1 + start % 4] for start in range(0, len(cases), 3)):
        assert matching(group, [" and ".join(shared_conditions(group))]) == group


def test_random_cases_depend_on_the_seed_and_span_the_space(drawn):
    assert [random_case(7, number) for number in range(20, 0, -1)] == drawn[20:0:-1]
    assert [random_case(8, number) for number in range(20)] != drawn[:20]
    assert all(Case.from_id(case.id) == case for case in drawn)
    seen = set(itertools.chain(*(row_of(case).items() for case in drawn)))
    assert {("form", "5-D"), ("dropout", "on"), ("autograd", "func"), ("kv_len", "one_over")} <= seen
    assert {(f"{tensor}_layout", "stated") for tensor in TENSORS} <= seen


def test_the_self_test_gets_the_ordinary_calls_among_the_same_cases(drawn):
    ordinary = random_cases(100, 7)
    assert ordinary == [case for case in drawn if case in ordinary]
    assert not any(case.problem.unusual_form or case.after for case in ordinary)


@pytest.mark.parametrize("text", ["kv_len%16=16", "kv_len%16=1,20", "q_len%8=8.."])
def test_a_remainder_that_no_size_has_is_refused(text):
    with pytest.raises(CaseError, match="is always below"):
        matching([], [text])


@pytest.mark.parametrize("axes", [{"scale": "x"}, {"softcap": None}, {"dropout": "0.1"}])
def test_an_axis_of_numbers_refuses_anything_else(axes):
    with pytest.raises(CaseError, match="must be a number"):
        Case.of(**axes)
