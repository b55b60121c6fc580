"""A kernel is taken as its author wrote it. Each one here asserts the limits that it declares."""

import functools
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from builders import check_here, kinds
from feature_kernels import flash_attn_func
from folders import TESTS
from sample_kernels import correct
from sdpa_cases import Case, suite
from sdpa_harness import packed, supports
from sdpa_harness.backends.fitting import fit, nearest
from sdpa_harness.backends.loading import load_backend
from sdpa_harness.results.runs import read_run
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.targets import Target

pytest_plugins = ["builders"]


def fitted(kernel, name):
    backend, cases = load_backend(Target.of(kernel)), suite(name)
    return [case for case in (*cases, *fit(backend, cases, name).added) if nearest(backend, case) == case]


def assert_passes_some(kernel, cases, count=25):
    small = [
        case for case in cases if case.problem.q_len * case.problem.kv_len <= 2**14 and not case.problem.unusual_form
    ]
    results = [check_here(kernel, **case.axes()) for case in small[:: 1 + len(small) // count]]
    assert [(each.case, each.findings) for each in results if each.is_wrong] == []
    assert sum(each.status == "pass" for each in results) >= len(results) / 2 > 0


@pytest.mark.parametrize(
    ("declaration", "holds"),
    [
        ({"equal_lengths": True}, lambda q, k, v, causal: q.shape[2] == k.shape[2]),
        ({"length_multiple": 64}, lambda q, k, v, causal: q.shape[2] % 64 == k.shape[2] % 64 == 0),
        ({"equal_head_dims": True}, lambda q, k, v, causal: q.shape[3] == v.shape[3]),
        ({"decode_only": True}, lambda q, k, v, causal: q.shape[2] == 1),
        ({"causal_only": True}, lambda q, k, v, causal: causal),
        ({"contiguous": True}, lambda *call: all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in call[:3])),
        ({"contiguous": "last_dim"}, lambda *call: all(x.stride(3) == 1 for x in call[:3])),
    ],
)
def test_a_kernel_gets_only_calls_within_its_limit_and_many_of_those(declaration, holds):
    @supports(**declaration, dropout=False)
    def kernel(query, key, value, **options):
        assert holds(query, key, value, options.get("is_causal"))
        return correct(query, key, value, **options)

    cases = fitted(kernel, "smoke")
    assert len(cases) >= 110
    assert_passes_some(kernel, cases)
    outside = check_here(kernel, q_len=5, kv_len=9, v_dim=8, k_layout="stride2")
    assert (outside.status, outside.reason[:23]) == ("unsupported", "declares no support for")


@pytest.mark.parametrize("further", [{}, {"gradients": False}, {"head_dims": [64], "dtypes": ["fp16"]}])
def test_the_narrowest_kernel_still_gets_a_hundred_cases_without_a_backward(further):
    limits = {"equal_lengths": True, "length_multiple": 128, "equal_head_dims": True, "contiguous": True}
    kernel = supports(**limits, **further)(lambda q, k, v, causal, sm_scale: None)
    assert sum(not (case.problem.grads or case.problem.unusual_form) for case in fitted(kernel, "smoke")) >= 100


def test_a_kernel_in_bshd_order_gets_its_own_contiguous_tensors():
    @supports(dim_order="bshd", contiguous=True, dropout=False)
    def kernel(*tensors, **options):
        assert all(each.is_contiguous() for each in tensors)
        return correct(*(each.transpose(1, 2) for each in tensors), **options).transpose(1, 2)

    assert_passes_some(kernel, fitted(kernel, "smoke"))


def test_one_word_declares_the_signature_of_flash_attn():
    kernel = supports(signature="flash_attn")(functools.partial(flash_attn_func))
    cases = fitted(kernel, "smoke")
    assert_passes_some(kernel, cases, count=60)
    assert {"left", "right", "softcap", "alibi"} <= {name for case in cases for name in case.problem.features}
    assert check_here(kernel, heads=4, kv_heads=2, kv_len=30, causal=True, scale=0.5, grads="qkv").status == "pass"

    wrapped = supports(signature="flash_attn")(lambda *tensors, **options: (flash_attn_func(*tensors, **options), None))
    assert check_here(wrapped, heads=4, kv_heads=2, kv_len=30, causal=True).status == "pass"


class _Positional(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale, warp_specialize=True):
        return correct(q, k, v, is_causal=causal, scale=sm_scale + 0)


def _other_defaults(q, k, v, causal=True, sm_scale=1):
    return correct(q, k, v, is_causal=causal, scale=sm_scale)


@pytest.mark.parametrize(
    "kernel", [_other_defaults, torch.no_grad()(_other_defaults), _Positional.apply, supports()(_Positional.apply)]
)
@pytest.mark.parametrize("axes", [{}, {"causal": True}, {"scale": 0.3}])
def test_the_usual_names_of_parameters_are_understood(kernel, axes):
    assert check_here(kernel, **axes).status == "pass"
    assert check_here(kernel, mask="holes").reason == "has no parameter attn_mask"


def test_a_kernel_needs_no_keyword_for_what_it_declares():
    kernel = supports(gqa=True, causal_only=True)(lambda q, k, v: correct(q, k, v, is_causal=True))
    assert check_here(kernel, heads=4, kv_heads=2, causal=True).status == "pass"


def test_a_kernel_may_declare_that_it_loses_nan():
    def kernel(*tensors):
        return correct(*tensors).nan_to_num()

    assert kinds(check_here(kernel)) == {("nan_lost", "out")}
    assert check_here(supports(propagates_nan=False)(kernel)).status == "pass"


class _Asserting(Paged):
    def __init__(self, holds):
        self.holds = holds

    def __call__(self, query, key, value, out, batch):
        assert self.holds(query, key, batch)
        return super().__call__(query, key, value, out, batch)


@pytest.mark.parametrize(
    ("for_packed", "for_supports", "holds"),
    [
        ({"block_sizes": [32, 64]}, {}, lambda q, k, batch: k.dim() == 4 and k.shape[1] in (32, 64)),
        ({"block_sizes": []}, {}, lambda q, k, batch: batch.block_table is None),
        ({"window": False, "softcap": False}, {}, lambda q, k, batch: batch.window is batch.softcap is None),
        ({}, {"decode_only": True}, lambda q, k, batch: batch.query_start.tolist() == list(range(len(q) + 1))),
        ({}, {"equal_lengths": True}, lambda q, k, batch: batch.query_start.diff().equal(batch.kv_lens)),
        ({}, {"contiguous": True}, lambda q, k, batch: q.is_contiguous() and k.is_contiguous()),
    ],
)
def test_a_packed_kernel_gets_only_calls_within_its_limit(for_packed, for_supports, holds):
    kernel = packed(**for_packed)(supports(**for_supports)(_Asserting(holds)))
    cases = fitted(kernel, "decode")
    assert len(cases) > 200
    assert_passes_some(kernel, cases, count=40)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: supports(signature="flash-attn"), "Did you mean flash_attn"),
        (lambda: supports(dim_order="BSHD"), "Did you mean bshd"),
        (lambda: supports(length_multiple=0), "whole number above 0"),
        (lambda: supports(contiguous="yes"), "contiguous takes true or false"),
        (lambda: supports(decode_only=True, equal_lengths=True), "does not go with"),
        (lambda: packed(block_sizes=16), "must be a list"),
        (lambda: packed(block_sizes=["16"]), "whole numbers"),
    ],
)
def test_a_bad_limit_is_refused(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_reentrant_checkpoint_has_its_gradients_judged(factor):
    def kernel(query, key, value, attn_mask=None):
        value = value + (factor - 1) * (value - value.detach())
        return checkpoint(correct, query, key, value, attn_mask, use_reentrant=True)

    result = check_here(kernel, mask="holes", mask_type="additive", grads="qkvm")
    assert {tensor for _, tensor in kinds(result)} == ({"dv"} if factor > 1 else set())
    assert result.status == ("fail" if factor > 1 else "pass")


@pytest.fixture
def their_kernels(tmp_path):
    shutil.copy(TESTS / "feature_kernels.py", tmp_path)
    (tmp_path / "theirs.py").write_text(
        """
import torch.nn.functional as F
from feature_kernels import flash_attn_func, top_left
from mine import correct

def whole_tiles(q, k, v, causal, sm_scale):
    assert q.shape == k.shape == v.shape and q.shape[2] % 64 == 0
    return correct(q, k, v, is_causal=causal, scale=sm_scale)

def other_corner(q, k, v, causal=False):
    return flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal).transpose(1, 2)

def no_window(q, k, v, window_size=(-1, -1), softcap=0.0):
    return top_left(q, k, v, softcap=softcap)

def only_sdpa(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, **options)

def hides_nan(*tensors, **options):
    return only_sdpa(*tensors, **options).nan_to_num()

def spoils_sdpa(*tensors, **options):
    return only_sdpa(*tensors, **options) * float("nan")

def like_sdpa(q, k, v, **options):
    out = correct(q, k, v, **options).clone()
    out[..., :-1, :] = float("nan")
    return out
"""
    )


@pytest.mark.parametrize(
    ("kernel", "declaration"),
    [
        ("flash_attn_func", 'signature="flash_attn"'),
        ("whole_tiles", "equal_lengths=True, length_multiple=64, equal_head_dims=True"),
        ("other_corner", 'causal="bottom_right"'),
        ("spoils_sdpa", None),
    ],
)
def test_a_mix_up_gets_the_declaration_that_makes_it_right(cli_here, their_kernels, tmp_path, kernel, declaration):
    (tmp_path / "few.toml").write_text("q_len = [5, 9, 11]\nkv_len = [20, 33]\ncausal = [false, true]")
    done = cli_here("run", f"--backend=theirs:{kernel}", "--suite=few.toml", "--jobs=1", "--out=out")
    assert done.returncode == 1
    for text in (done.stdout, (tmp_path / "out/report.md").read_text()):
        assert f"@sdpa_harness.supports({declaration})" in text if declaration else "supports(" not in text


def test_a_reproduction_calls_the_kernel_by_its_own_signature(cli, their_kernels, tmp_path):
    (tmp_path / "wrong.py").write_text(
        "import sdpa_harness, theirs\n"
        "@sdpa_harness.supports(signature='flash_attn')\n"
        "def attention(q, k, v, causal=False):\n"
        "    return theirs.flash_attn_func(q, k, v, causal=causal and q.shape[1] < 3)\n"
    )
    done = cli("shrink", "fp32-b1-h2-lq5-lk5-d4-causal", "--backend=wrong:attention", "--out=out")
    assert "which ends in: AssertionError: out is off by" in done.stdout
    assert "bshd=True" in next(tmp_path.glob("out/**/repro.py")).read_text()


def test_the_default_run_gives_a_kernel_the_window_that_it_names(cli_here, their_kernels, tmp_path):
    done = cli_here("run", "--backend=theirs:no_window", "--max-failures=2", "--out=out")
    failed = [Case.from_id(each.case) for each in read_run(tmp_path / "out").results if each.is_wrong]
    assert done.returncode == 1
    assert all(case.problem.features.keys() & {"left", "right"} for case in failed)
    assert "never given" not in done.stdout


def test_so_does_the_test_in_the_readme(run_pytest, their_kernels):
    test = "import sdpa_harness, theirs\ndef test(sdpa_case): sdpa_harness.assert_conforms(theirs.no_window, sdpa_case)"
    done = run_pytest(test, "-x")
    assert done.returncode == 1
    assert "-left" in done.stdout or "-right" in done.stdout


@pytest.mark.parametrize("kernel", ["only_sdpa", "spoils_sdpa", "like_sdpa", "hides_nan"])
def test_only_a_function_that_calls_sdpa_shares_its_known_faults(cli_here, their_kernels, tmp_path, kernel):
    is_torchs = kernel == "only_sdpa"
    query = torch.ones(1, 1, 32, 16)
    if not F.scaled_dot_product_attention(query, query, query, is_causal=True, scale=0.0).isnan().any():
        pytest.skip("this torch lacks the fault")
    case = "fp32-b1-h1-lq32-lk32-d16-causal-scale:0"
    done = cli_here("run", f"--backend=theirs:{kernel}", f"--case={case}", "--case=fp32-b1-h1-lq2-lk64-d4", "--out=out")
    assert done.returncode == (0 if is_torchs else 1)
    known = {each.case: each.known for each in read_run(tmp_path / "out").results}
    assert known["fp32-b1-h1-lq2-lk64-d4"] is None
    if kernel != "spoils_sdpa":
        assert known[case] == ("cpu-causal-nonpositive-scale" if is_torchs else None)
