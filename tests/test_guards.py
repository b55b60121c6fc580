import pytest
import torch

import sample_kernels
from builders import check_here, make_result, make_run
from sdpa_cases import Case
from sdpa_cases.suites.families import MODERNBERT
from sdpa_harness.guards import contiguous_qkv, expand_mask
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.runner.guard_plan import alters


@pytest.mark.parametrize(
    ("kernel", "guard", "axes"),
    [
        (sample_kernels.v_with_k_row_stride, "contiguous-qkv", {**MODERNBERT, "grads": "qkv"}),
        (sample_kernels.masks_only_the_first_row, "expand-mask", {"mask": "padding", "mask_shape": "b11k"}),
    ],
)
def test_a_guard_mends_the_fault_that_it_is_for(kernel, guard, axes):
    assert check_here(kernel, **axes).status == "fail"
    assert check_here(kernel, guard, **axes).status == "pass"


@pytest.mark.parametrize("shape", [(1, 7), (3, 1, 7), (2, 1, 1, 7)])
def test_expand_mask_makes_a_view_for_positional_and_keyword_calls(shape):
    q, mask = torch.zeros(2, 3, 5, 4), torch.zeros(shape)
    guarded = expand_mask(lambda q, k, v, attn_mask=None, **options: attn_mask)
    for seen in (guarded(q, q, q, mask), guarded(query=q, key=q, value=q, attn_mask=mask, enable_gqa=False)):
        assert (seen.shape, seen.stride(-2), seen.data_ptr()) == ((*shape[:-2], 5, 7), 0, mask.data_ptr())
    assert guarded(q, q, q) is None


@pytest.mark.parametrize(
    ("guard", "axes", "altered"),
    [
        (contiguous_qkv, {}, False),
        (contiguous_qkv, {"k_layout": "bshd"}, True),
        (contiguous_qkv, {"k_layout": "bshd", "heads": 1}, False),
        (contiguous_qkv, {"k_layout": "misaligned"}, False),
        (expand_mask, {"mask": "holes"}, False),
        (expand_mask, {"mask": "holes", "mask_shape": "1k"}, True),
        (expand_mask, {"mask": "holes", "mask_shape": "1k", "q_len": 1}, False),
        (expand_mask, {"mask": "holes", "mask_shape": "1k", "mask_layout": "expanded"}, False),
    ],
)
def test_a_guard_is_planned_only_where_it_alters_the_call(guard, axes, altered):
    assert alters(guard, Case.of(**axes)) is altered


@pytest.mark.parametrize(
    ("pairs", "word"),
    [
        ([("fail", "pass"), ("pass", "pass"), ("fail", "fail")], "needed"),
        ([("crash", "pass")], "needed"),
        ([("fail", "fail"), ("pass", "pass")], "ineffective"),
        ([("pass", "fail")], "harmful"),
        ([("pass", "unsupported")], "harmful"),
        ([("unsupported", "fail")], "harmful"),
        ([("fail", "pass"), ("pass", "error")], "mixed"),
        ([("pass", "pass"), ("unsupported", "pass")], "not needed"),
        ([("unsupported", "unsupported"), ("pass", "out_of_memory")], "untested"),
    ],
)
def test_verdicts(pairs, word):
    results = [
        make_result(status, case=f"case{number}", guard=guard)
        for number, statuses in enumerate(pairs)
        for status, guard in zip(statuses, (None, "g"), strict=True)
    ]
    assert [verdict.word for verdict in guard_verdicts(make_run(*results))] == [word]
