"""Each invariant is named by a kernel that breaks it. The planted faults serve as those kernels."""

import functools
import math

import pytest
import torch

import sample_kernels
from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases import Case
from sdpa_harness import supports
from sdpa_harness.selftest.planted import FAULTS, declared
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.selftest.variants import VARIANTS

DROPOUT = {"dtype": "fp16", "batch": 1, "heads": 2, "q_len": 136, "head_dim": 64, "dropout": 0.25, "grads": "qkv"}
LONG = {"dtype": "bf16", "batch": 1, "heads": 2, "q_len": 8, "kv_len": 4099, "head_dim": 64}


@pytest.mark.parametrize(
    ("fault", "axes", "kind"),
    [
        ("indexing/one-key-dropped", {**LONG, "values": "count"}, "mismatch"),
        ("indexing/one-key-doubled", {**LONG, "values": "count"}, "mismatch"),
        ("indexing/tail-padding-counted", {**LONG, "values": "negative"}, "weights_sum"),
        ("numerics/output-truncated", {"dtype": "bf16", "q_len": 64, "values": "offset"}, "bias"),
        ("gradients/dq-two-percent-off", {"dtype": "bf16", "q_len": 64, "grads": "q"}, "bias"),
        ("numerics/raised-noise-floor", {"dtype": "fp16", "q_len": 128, "head_dim": 64, "values": "offset"}, "noise"),
        ("masks/finite-fill-for-hidden-keys", {"dtype": "bf16", "causal": True}, "hidden_keys"),
        ("numerics/nan-becomes-zero", {}, "nan_lost"),
        ("gradients/group-keeps-one-head", {"kv_heads": 1, "grads": "v"}, "dv_sum"),
        ("gradients/mask-gradient-scaled", {"mask": "holes", "mask_type": "additive", "grads": "m"}, "mismatch"),
        ("state/scales-query-in-place", {}, "input_changed"),
        ("state/writes-past-the-keys", {}, "out_of_bounds_write"),
        ("state/output-buffer-reused", {}, "output_overwritten"),
        ("state/statistics-shared-by-calls", {"grads": "qkv"}, "shared_state"),
        ("state/forward-varies", {"kv_len": 300}, "not_repeatable"),
        ("state/lengths-not-compared", {"invalid": "long_v"}, "accepted_invalid"),
        ("state/plan-ignores-scale", {"scale": 1, "after": Case.of()}, "mismatch"),
        ("dropout/rate-too-low", DROPOUT, "dropout_rate"),
        ("dropout/not-rescaled", DROPOUT, "dropout_scale"),
        ("dropout/same-for-every-head", DROPOUT, "dropout_correlated"),
        ("dropout/repeats-in-each-tile", DROPOUT, "dropout_correlated"),
        ("dropout/never-advances", DROPOUT, "dropout_frozen"),
        ("dropout/backward-draws-again", DROPOUT, "dropout_backward"),
    ],
)
def test_a_fault_is_named_and_the_kernel_without_it_passes(fault, axes, kind):
    faulty, right = (supports(invalid_calls=True)(kernel(key_block=128)) for kernel in (FAULTS[fault], Tiled))
    assert check_here(right, **axes).status == "pass"
    assert kind in {finding.kind for finding in check_here(faulty, **axes).findings}


def test_uninitialised_memory_is_seen_whatever_it_holds():
    def adds_nothing_to_garbage(query, key, value):
        garbage = torch.empty_like(query)
        # Harmless for anything but the NaN that torch fills in on request.
        return correct(query, key, value) + (garbage if torch.are_deterministic_algorithms_enabled() else 0)

    assert kinds(check_here(adds_nothing_to_garbage)) == {("stale_memory", "out")}
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_kernel_may_take_another_path_in_deterministic_mode():
    def two_paths(*tensors):
        return Tiled(reverse=torch.are_deterministic_algorithms_enabled())(*tensors)

    assert check_here(two_paths, kv_len=300).status == "pass"


@pytest.mark.parametrize("error", [NotImplementedError, ValueError])
def test_a_kernel_may_raise_on_nan(error):
    def careful(*tensors):
        if any(tensor.isnan().any() for tensor in tensors):
            raise error("NaN")
        return correct(*tensors)

    assert check_here(careful).status == "pass"


@pytest.mark.parametrize("dtype", ["fp16", "fp32", "fp64"])
def test_splits_may_be_merged_by_their_log_sum_exps(dtype):
    class MergesByLse(Tiled):
        def combine(self, call, parts):
            outs, peaks, totals = map(torch.stack, zip(*parts, strict=True))
            lses = peaks + totals.log()
            return (outs * (lses - lses.logsumexp(0)).exp()).sum(0), *super().combine(call, parts)[1:]

    axes = {"dtype": dtype, "q_len": 133, "head_dim": 64, "values": "negative_overflow", "grads": "qkv"}
    assert check_here(MergesByLse(key_block=32, splits=4), **axes).findings == []


def test_equal_features_may_all_round_the_same_way():
    case = Case.from_id("bf16-b1-h3-lq2-lk1-d256-values:negative-grad:qkv-krep:bhld-seed369728")
    assert check_here(VARIANTS["prescaled-k-in-backward"], **case.axes()).findings == []


@pytest.mark.parametrize(("v_dim", "status"), [(128, "pass"), (512, "unsupported")])
def test_an_unfused_kernel_is_not_blamed_where_dp_overflows_fp16(v_dim, status):
    axes = {"dtype": "fp16", "values": "offset", "grads": "q", "grad_out_repeats": "d", "v_dim": v_dim}
    assert check_here(declared(VARIANTS["unfused"]), **axes).status == status


def test_an_input_transposed_in_place_is_noticed():
    def transposes(query, key, value):
        out = correct(query, key, value)
        key.transpose_(2, 3)
        return out

    assert kinds(check_here(transposes)) == {("input_changed", "k")}


def test_a_users_kernel_gets_invalid_calls_only_on_request():
    assert check_here(correct, invalid="short_v").status == "unsupported"
    assert check_here(supports(invalid_calls=True)(Tiled()), invalid="short_v").status == "pass"


@pytest.mark.parametrize("axes", [{}, {"causal": True}, {"mask": "dead_rows", "kv_heads": 1}])
def test_torchs_dropout_passes(axes):
    assert check_here("math", **DROPOUT, **axes).status == "pass"


@pytest.mark.parametrize(
    ("precision", "dtype"), [("tf32", "fp32"), ("bf16", "fp32"), ("fp16", "fp32"), ("fp8", "bf16"), ("int8", "fp16")]
)
def test_an_approximate_kernel_passes_once_it_declares_its_precision(precision, dtype):
    def kernel(factor=1, **declared):
        approximate = functools.partial(sample_kernels.approximate, precision)
        return supports(**declared)(lambda *args, **kwargs: factor * approximate(*args, **kwargs))

    axes = {"dtype": dtype, "q_len": 70, "head_dim": 64, "causal": True, "grads": "qkv"}
    assert check_here(kernel(), **axes).status == "fail"
    assert check_here(kernel(precision=precision), **axes).status == "pass"
    assert check_here(kernel(2, precision=precision), **axes).status == "fail"


def test_values_beyond_a_declared_precision_are_declined():
    assert "range of fp16" in check_here(supports(precision="fp16")(Tiled()), values="wide").reason


@pytest.mark.parametrize(("values", "weights"), [("pick", [1.0]), ("pair", [0.5, 0.5])])
def test_probes_pick_every_key_in_turn(values, weights):
    inputs = Case.of(batch=1, heads=1, q_len=300, head_dim=64, values=values).inputs()
    top = (inputs.q @ inputs.k.mT / math.sqrt(64)).softmax(-1).topk(len(weights))
    torch.testing.assert_close(top.values, torch.tensor(weights).expand_as(top.values), atol=1e-3, rtol=0)
    assert set(top.indices.flatten().tolist()) == set(range(300))


@pytest.mark.parametrize(
    ("values", "holds"),
    [
        ("negative", lambda products, v: products.max() / 8 < -90),
        ("overflow", lambda products, v: products.max() > 65504),
        ("negative_overflow", lambda products, v: products.max() / 8 < -5e4),
        ("wide", lambda products, v: v.abs().max() > 65504 and products.abs().max() < 100),
        ("offset", lambda products, v: v.mean() > 50),
    ],
)
def test_values_reach_the_range_that_they_are_for(values, holds):
    inputs = Case.of(head_dim=64, values=values).inputs()
    assert holds(inputs.q @ inputs.k.mT, inputs.v)


def _with_last_element(change):
    def kernel(query, key, value, **options):
        out = correct(query, key, value, **options).clone()
        out[-1, -1, 0, -1] += change
        return out

    return kernel


def test_an_output_is_judged_anew_when_one_element_differs_from_an_earlier_one():
    right, wrong, again = (check_here(_with_last_element(change)) for change in (0, 1e-3, 0))
    assert (right.status, again.status, again.fingerprint) == ("pass", "pass", right.fingerprint)
    assert {("mismatch", "out"), ("weights_sum", "out")} <= kinds(wrong)


def test_a_kernel_that_writes_to_its_inputs_does_not_corrupt_the_next_check_of_the_case():
    assert ("input_changed", "q") in kinds(check_here(FAULTS["state/scales-query-in-place"]()))
    assert check_here(correct).status == "pass"


def test_an_output_whose_memory_does_not_hold_its_values_is_judged_by_its_values():
    assert check_here(lambda query, key, value: torch._neg_view(-correct(query, key, value))).status == "pass"


def test_every_call_of_a_check_has_the_cases_own_strides():
    def asserts_its_layout(query, key, value):
        assert (query.stride(), value.storage_offset() % 2) == ((128, 1, 8, 1), 1)
        return correct(query, key, value)

    axes = {"heads": 8, "q_len": 16, "head_dim": 1, "q_layout": "bshd", "v_layout": "misaligned", "grads": "qkv"}
    assert check_here(asserts_its_layout, **axes).status == "pass"
