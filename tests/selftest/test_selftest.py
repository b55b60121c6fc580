import pytest

from builders import check_here, make_result, setup_of
from sdpa_cases import Case
from sdpa_cases.sampling import random_cases
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.selftest import tolerances
from sdpa_harness.selftest.planted import FAULTS
from sdpa_harness.selftest.scoring import Score, summarize
from sdpa_harness.selftest.variants import VARIANTS


@pytest.mark.slow
def test_the_quick_selftest_catches_every_fault_with_no_false_alarm(cli):
    done = cli("selftest", "--quick")
    assert done.returncode == 0, done.stdout
    assert f"{len(FAULTS)} of {len(FAULTS)} planted faults caught, 0 false alarms" in done.stdout


def test_random_cases_raise_no_false_alarm(cli):
    done = cli("selftest", "--random", 8, "--seed", 7, "--jobs", 1)
    assert done.returncode == 0, done.stdout
    assert all(variant in done.stdout for variant in VARIANTS)


def test_rounding_ds_is_no_fault_where_dp_hardly_varies():
    axes = Case.from_id("bf16-b1-h13-lq426-lk2-d16-values:pair-grad:q-seed2442").axes()
    assert check_here(VARIANTS["exp2-reversed"], **axes).ratio < 0.5


def test_a_seed_gives_the_same_random_cases():
    assert random_cases(50, 1) == random_cases(50, 1) != random_cases(50, 2)
    assert all(Case.from_id(case.id) == case for case in random_cases(300, 1))


@pytest.mark.parametrize(
    ("score", "exit_code"),
    [
        (Score(catches=dict.fromkeys(FAULTS, make_result("fail"))), 0),
        (Score(catches=dict.fromkeys(list(FAULTS)[1:], make_result("fail"))), 1),
        (Score(catches=dict.fromkeys(FAULTS, make_result("fail")), false_alarms=[make_result("fail")]), 1),
    ],
)
def test_a_miss_or_a_false_alarm_fails_the_selftest(score, exit_code):
    assert summarize(score, "", with_faults=True).outcome.exit_code == exit_code


def test_other_projects_tolerances_see_a_gross_fault_and_miss_a_subtle_one():
    axes = {"dtype": "bf16", "q_len": 64, "scale": 0.1, "grads": "qkv"}

    def rejecting_rules(fault):
        return tolerances.rejecting_rules(setup_of(Check(Case.of(**axes), Target.of(FAULTS[fault]()))))

    assert rejecting_rules("numerics/scale-ignored") == set(tolerances.RULES)
    assert "PyTorch" not in rejecting_rules("gradients/dq-two-percent-off")
    assert check_here(FAULTS["gradients/dq-two-percent-off"](), **axes).status == "fail"
