import itertools

import pytest
import torch

from builders import check_here, kinds
from sample_kernels import bottom_right, correct, forward_only
from sdpa_cases import Case
from sdpa_cases.values import RowTable
from sdpa_harness.checks import huge
from sdpa_harness.selftest.variants import VARIANTS

# The same path as a case of gigabytes takes, with more rows and heads than it samples.
SMALL = {"huge": True, "dtype": "bf16", "batch": 5, "heads": 6, "kv_heads": 3, "q_len": 150, "kv_len": 140}
MASKS = [{"causal": True}, {"mask": "holes", "mask_type": "additive"}, {"mask": "padding", "mask_shape": "b11k"}]


@pytest.mark.parametrize(("variant", "axes"), list(zip(VARIANTS, itertools.cycle(MASKS))))
def test_correct_kernels_pass(variant, axes):
    result = check_here(
        VARIANTS[variant].__call__, **SMALL | {"heads": 2, "kv_heads": 1}, **axes, v_layout="bshd", grads="qkv"
    )
    assert result.status == "pass", result.findings
    assert 0.05 < result.ratio < 1


def test_a_declared_diagonal_is_respected():
    assert check_here(bottom_right, **SMALL, causal=True, grads="qkv").status == "pass"


def test_any_rows_can_be_had_without_the_rest():
    case = Case.of(**SMALL, mask="padding", mask_shape="b1qk")
    inputs, index = case.inputs(), [torch.tensor([at]).numpy() for at in (4, 2, 77)]
    assert torch.equal(RowTable(case.problem, "k").rows(*index)[0], inputs.k[4, 2, 77])
    assert torch.equal(RowTable(case.problem, "mask").rows(*index)[0], inputs.options["attn_mask"][4, 0, 77])
    assert inputs.options["attn_mask"][:, 0, 0].sum(-1).tolist() == [105, 35, 70, 140, 105]


def test_samples_include_the_ends_and_both_sides_of_each_overflow():
    heads, rows = huge.samples(Case.of(huge=True, batch=1, heads=1, q_len=65600, kv_len=65600))
    assert {0, 65599, 2**31 // 65600, 2**31 // 65600 + 1, 2**32 // 65600 + 1} <= set(rows)
    heads, _ = huge.samples(Case.of(huge=True, batch=70000, heads=2, q_len=4))
    assert {(0, 0), (65535, 0), (65536, 0), (69999, 1)} <= set(heads)


def test_a_batch_index_that_wraps_at_16_bits_is_found_where_it_is():
    def wraps(query, key, value):
        return correct(query, key, value[torch.arange(len(value)) % 65536])

    (finding,) = check_here(wraps, huge=True, batch=65537, heads=1, q_len=2, head_dim=4).findings
    assert (finding.kind, finding.index[0]) == ("mismatch", 65536)
    assert finding.message.startswith("out[65536, 0, ")


@pytest.mark.parametrize(("garbage", "kind"), [(0, "weights_sum"), (torch.nan, "nonfinite")])
def test_the_invariants_see_a_row_that_is_not_sampled(garbage, kind):
    def skips_a_row(query, key, value, **options):
        out = correct(query, key, value, **options)
        out[3, 1, 77] = garbage
        return out

    (finding,) = check_here(skips_a_row, **SMALL).findings
    assert (finding.kind, finding.index[:3]) == (kind, (3, 1, 77))


@pytest.mark.parametrize(("tensor", "item", "kind"), [(1, 4, "mismatch"), (2, 3, "dv_sum")])
def test_gradients_that_sum_over_all_rows_are_judged(tensor, item, kind):
    def loses_an_item(*tensors, **options):
        tensors = list(tensors)
        lost = (torch.arange(5) == item).view(-1, 1, 1, 1)
        tensors[tensor] = torch.where(lost, tensors[tensor].detach(), tensors[tensor])
        return correct(*tensors, **options)

    assert kinds(check_here(loses_an_item, **SMALL, grads="qkv")) == {(kind, "d" + "qkv"[tensor])}


def test_a_case_that_cannot_fit_says_so_before_it_allocates(monkeypatch):
    monkeypatch.setattr(huge, "free_bytes", lambda device: 8 * 2**30)
    monkeypatch.setattr(Case, "inputs", lambda *_: pytest.fail("it allocated"))
    long_rows = {"huge": True, "batch": 1, "heads": 1, "q_len": 65600}
    for backend, axes in (("math", {}), ("default", {"v_layout": "stride2"}), ("cpu", {"mask": "holes"})):
        result = check_here(backend, **long_rows, **axes)
        assert result.status == "out_of_memory"
        assert "GB, of 8" in result.reason
    assert huge.bytes_needed(Case.of(**long_rows), unfused=False) < 3 * 2**30


def test_a_kernel_that_needs_more_than_was_foreseen_is_refused_it(monkeypatch):
    def greedy(query, key, value, **options):
        torch.empty(6 * 2**30, dtype=torch.uint8)
        return correct(query, key, value, **options)

    monkeypatch.setattr(huge, "free_bytes", lambda device: 3 * 2**30)
    assert check_here(greedy, **SMALL).status == "out_of_memory"


def test_a_wrong_forward_fails_though_the_backward_is_declined():
    def doubled(*tensors, **options):
        return 2 * forward_only(*tensors, **options)

    assert check_here(forward_only, **SMALL, grads="qkv").status == "unsupported"
    assert check_here(doubled, **SMALL, grads="qkv").status == "fail"
