import copy
import functools
import inspect
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch

from builders import check_here, make_result, setup_of
from sdpa_cases import Case
from sdpa_cases.generate import random_cases
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.diagnose import script_runs
from sdpa_harness.diagnose.script import VALUES_FILE, Script
from sdpa_harness.results.records import FAILURES
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest import addressing_faults, arithmetic_faults, features, paged, state_faults, tolerances
from sdpa_harness.selftest.planted import FAULTS, backend_name, declared, planted
from sdpa_harness.selftest.scoring import Score, summarize
from sdpa_harness.selftest.variants import VARIANTS
from sdpa_harness.targets import Target

CATCHING_CASES = msgspec.toml.decode(Path(__file__).with_name("catching_cases.toml").read_bytes())
KILLS_ITS_PROCESS = "state/crashes-on-misaligned-keys"


@functools.cache
def checked(fault):
    """Returns the setup and the result of a fault's stored case."""
    check = Check(Case.from_id(CATCHING_CASES[fault]["case"]), Target.of(planted(fault)))
    if fault == KILLS_ITS_PROCESS:
        with closing(Session(Request(backends=["math"], guards=["none"], baseline="none", device="cpu"))) as session:
            return None, session.run_check(Check(check.case, Target(backend_name(fault))))
    setup = setup_of(check)
    return setup, run_check(setup)


def test_each_class_of_a_fault_is_listed_in_triggers_toml():
    modules = (addressing_faults, arithmetic_faults, state_faults, features, paged)
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    public = {each for each in classes if inspect.getmodule(each) in modules and not each.__name__.startswith("_")}
    assert public - set(FAULTS.values()) == {features.WithFeatures, paged.Paged, paged.Flattening}


def test_each_fault_has_a_stored_case():
    assert list(CATCHING_CASES) == list(FAULTS), "`sdpa-harness selftest --quick` names the case that catches each"


@pytest.mark.parametrize("fault", CATCHING_CASES)
def test_a_planted_fault_is_caught_by_its_stored_case(fault):
    _, result = checked(fault)
    assert result.status in FAILURES
    assert CATCHING_CASES[fault]["finding"] in {finding.kind for finding in result.findings}


@pytest.fixture
def script_path(tmp_path, monkeypatch):
    """Undoes what a script does to the process."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path / "repro.py"
    torch.set_grad_enabled(True)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def scripts_for(fault, finding, setup, path):
    kernel = f"from sdpa_harness.selftest.planted import planted\nattention = planted({fault!r})"
    script, limits = Script(setup.case, finding, kernel, conventions=script_runs.conventions_of(setup)), [None]
    if script.problem.is_packed:
        limits = [script_runs.packed_limit(setup, script.tensor)]
    elif script.test == "values":
        script = replace(script, stored_sizes=script_runs.write_values(setup, path.with_name(VALUES_FILE)))
        limits = script_runs.dense_limits(setup, script.render(), path, script.tensor)
    return [replace(script, limit=limit) for limit in limits]


@pytest.mark.parametrize("fault", [fault for fault in CATCHING_CASES if fault != KILLS_ITS_PROCESS])
def test_a_planted_fault_has_a_script_that_fails_on_it_and_passes_on_a_correct_kernel(fault, script_path):
    setup, result = checked(fault)

    def fails(script):
        error = script_runs.outcome(setup, script.render(), script_path)
        return error.startswith((script.finding.error or "AssertionError").partition(":")[0])

    def passes_on_a_correct_kernel(script):
        if not script_runs.torch_supports(setup.case.problem):
            return True  # For these, `dense_limits` and test_scripts.py check the script's reference.
        source = replace(script, kernel="").render()
        return script_runs.outcome(setup, source, script_path, on_correct_kernel=True) == script_runs.PASSED

    findings = [each for each in result.findings if each.kind == CATCHING_CASES[fault]["finding"]]
    scripts = (script for finding in findings for script in scripts_for(fault, finding, setup, script_path))
    assert any(fails(script) and passes_on_a_correct_kernel(script) for script in scripts)


@pytest.mark.slow
def test_the_quick_selftest_catches_every_fault_with_no_false_alarm(cli):
    done = cli("selftest", "--quick")
    assert done.returncode == 0, done.stdout
    assert f"{len(FAULTS)} of {len(FAULTS)} planted faults caught, 0 false alarms" in done.stdout


@pytest.mark.slow
def test_the_selftest_on_random_cases_raises_no_false_alarm(cli):
    done = cli("selftest", "--random", 30, "--seed", 7)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_correct_variant_passes(variant):
    axes = {"q_len": 40, "kv_len": 300, "heads": 2, "kv_heads": 1, "mask": "dead_rows", "grads": "qkv"}
    for dtype in ("fp16", "bf16", "fp32"):
        assert check_here(declared(copy.copy(VARIANTS[variant])), dtype=dtype, **axes).status == "pass"


def test_rounding_ds_is_no_fault_where_dp_hardly_varies():
    axes = Case.from_id("bf16-b1-h13-lq426-lk2-d16-values:pair-grad:q-seed2442").axes()
    assert check_here(VARIANTS["exp2-reversed"], **axes).ratio < 0.5


def test_a_seed_gives_the_same_random_cases():
    assert random_cases(10, 1) == random_cases(10, 1) != random_cases(10, 2)
    assert all(Case.from_id(case.id) == case for case in random_cases(150, 1))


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
