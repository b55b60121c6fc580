import shutil

import pytest

from feature_kernels import half_only, top_left
from folders import TESTS
from sdpa_cases import Case, suite
from sdpa_cases.generate.factors import rows_of, space_within
from sdpa_harness import supports
from sdpa_harness.backends.fitting import fit, nearest
from sdpa_harness.backends.user import UserBackend
from sdpa_harness.results.runs import read_run

THEIR_TEST = """
import pytest
from feature_kernels import half_only
from sdpa_harness import assert_conforms, supports

@supports(dtypes=["fp16"], head_dims=[64])
def wrong(query, key, value, **options):
    return half_only(query, key, value, **options) * 2

def test_right(sdpa_case):
    assert_conforms(half_only, sdpa_case)

def test_wrong(sdpa_case):
    assert_conforms(wrong, sdpa_case)

@pytest.mark.parametrize("case", ["fp32-b2-h2-lq133-lk133-d32"])
def test_chosen(case):
    assert_conforms(half_only, case)
"""


def declaring(**limits):
    return UserBackend(supports(**limits)(lambda query, key, value, **options: None))


def moved(backend, case_id):
    found = nearest(backend, Case.from_id(case_id))
    return found and found.id


@pytest.mark.parametrize(
    ("limits", "given", "wanted"),
    [
        (
            {"dtypes": ["fp16"], "head_dims": [64, 128]},
            "fp32-b2-h3-lq9-lk9-d16-v:bshd",
            "fp16-b2-h3-lq9-lk9-d64-v:bshd",
        ),
        ({"head_dims": [64, 128]}, "fp32-b2-h3-lq9-lk9-d96", "fp32-b2-h3-lq9-lk9-d128"),
        ({"head_dims": [64, 128]}, "fp32-b2-h3-lq9-lk9-d16-dv8", "fp32-b2-h3-lq9-lk9-d128-dv64"),
        ({"head_dims": [64]}, "fp32-b2-h3-lq9-lk9-d16-dv8", "fp32-b2-h3-lq9-lk9-d64"),
        ({"dtypes": ["fp16", "bf16"]}, "fp32-b2-h3-lq9-lk9-d16-values:wide", "bf16-b2-h3-lq9-lk9-d16-values:wide"),
        ({"dtypes": ["fp16"]}, "fp32-b2-h3-lq9-lk9-d16-values:wide", "fp16-b2-h3-lq9-lk9-d16-values:large"),
        ({"masks": ["causal"]}, "fp32-b2-h3-lq9-lk9-d16-mask:lower", "fp32-b2-h3-lq9-lk9-d16-causal"),
        ({"masks": ["bool"]}, "fp32-b2-h3-lq9-lk9-d16-causal", "fp32-b2-h3-lq9-lk9-d16-mask:lower-mshape:qk"),
        ({"gradients": False, "gqa": False}, "fp32-b2-h4-hkv2-lq9-lk9-d16-grad:qkv-do:bshd", "fp32-b2-h4-lq9-lk9-d16"),
        ({"head_dims": [64]}, "fp32-b2-h3-lq9-lk9-d16-q:432x144x16x1", None),
        ({"head_dims": []}, "fp32-b2-h3-lq9-lk9-d16", None),
        ({"dtypes": ["fp16"]}, "fp32-b2-h3-lq9-lk9-d16-invalid:long_v", None),
        ({}, "fp32-b2-h3-lq9-lk9-d16-sinks", None),
    ],
)
def test_a_case_changes_only_in_what_the_kernel_lacks(limits, given, wanted):
    assert moved(declaring(**limits), given) == wanted


def test_a_signature_counts_as_a_declaration():
    backend = UserBackend(lambda query, key, value, is_causal=False, softcap=0.0: None)
    given = "fp32-b2-h4-hkv2-lq9-lk9-d16-scale:0.5-mask:holes-softcap:2-sinks-lse-grad:qs"
    assert moved(backend, given) == "fp32-b2-h4-lq9-lk9-d16-softcap:2-grad:q"
    assert moved(UserBackend(top_left), given) == given


def test_a_kernel_without_limits_gets_no_further_case():
    assert fit(declaring(), suite("smoke"), "smoke").added == []


def test_a_narrow_kernel_supports_most_of_smoke():
    backend = UserBackend(half_only)
    assert len({nearest(backend, case) for case in suite("smoke")}) > 250


@pytest.mark.parametrize(
    "limits",
    [
        {"dtypes": ["bf16"], "head_dims": [64, 80], "masks": ["causal"], "gradients": False, "unusual_calls": False},
        {"head_dims": range(8, 257, 8), "masks": [], "gqa": False, "dropout": False},
    ],
)
def test_a_fitted_suite_covers_all_pairs_of_what_a_kernel_supports(limits):
    backend, cases = declaring(**limits), suite("pr")[::4]
    fitted = fit(backend, cases, "pr")
    assert not any(backend.support.first_unsupported(case.problem) for case in fitted.added)
    supported = [case for case in [*cases, *fitted.added] if not backend.support.first_unsupported(case.problem)]
    space = space_within(fitted.supported_values)
    assert space.tuples(space.uncovered(rows_of(supported), 2)) == []
    assert set(map(int, fitted.supported_values["head_dim"])) <= set(limits["head_dims"])
    assert space.count(space.uncovered([], 2)) > 2000


def test_the_default_run_fits_the_kernel_and_chosen_cases_stay(cli, tmp_path):
    shutil.copy(TESTS / "feature_kernels.py", tmp_path)
    words = ("run", "--backend=feature_kernels:half_only", "--guard=none", "--out=out")
    cli(*words, "--shard=1/24", "--jobs=1")
    executed = [each.case for each in read_run(tmp_path / "out").results if each.status != "unsupported"]
    assert len(executed) > 5
    assert all(case.startswith("fp16") for case in executed)
    assert cli(*words, "--case=fp32-b1-h1-lq4-lk4-d16").returncode == 2


def test_under_pytest_a_fitted_case_is_checked_and_reported_under_its_own_id(run_pytest, tmp_path):
    shutil.copy(TESTS / "feature_kernels.py", tmp_path)
    done = run_pytest(THEIR_TEST, "-k", "fp32-b2-h2-lq133-lk133-d32 and not bshd and not sbhd and not packed")
    assert "1 failed, 1 passed, 1 skipped" in done.stdout
    assert "test_wrong[fp16-b2-h2-lq133-lk133-d64]' --sdpa-case=fp16-b2-h2-lq133-lk133-d64" in done.stdout
