import itertools
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from builders import make_result, make_run, store
from folders import TESTS
from sdpa_cases import Case, captured, suite
from sdpa_cases.case import changed
from sdpa_cases.selection import matching
from sdpa_harness import capture
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose import bug_report
from sdpa_harness.diagnose.diagnosis import Diagnosis, diagnose
from sdpa_harness.diagnose.fuzz import simpler_cases
from sdpa_harness.diagnose.repro import write_reproduction
from sdpa_harness.diagnose.shrink import Experiments, simplified, smallest
from sdpa_harness.diagnose.trigger import find_trigger
from sdpa_harness.results.known_issues import load_known_issues
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest.planted import backend_name
from sdpa_harness.selftest.shrinking import differences
from sdpa_harness.targets import Target

pytest_plugins = ["builders"]

ISSUE = """
schema = 1
[[issue]]
id = "mine"
explanation = "V is read with K's row stride."
backends = ["cpu"]
findings = ["mismatch"]
"""


@pytest.fixture(scope="module")
def session():
    with closing(Session(Request(backends=["math"], guards=["none"], baseline="none", device="cpu"))) as opened:
        yield opened


@pytest.fixture
def shrunk(session, tmp_path):
    def run(backend, case, **limit):
        return diagnose(session, session.workers()[0], Check(case, Target(backend)), tmp_path, **limit)

    return run


def trigger_of(case, is_wrong):
    """Shrinks a failure of a mock worker, whose checks fail wherever `is_wrong` says."""
    worker = Mock(run=lambda check: make_result("fail" if is_wrong(check.case) else "pass", check.case.id))
    session = SimpleNamespace(plan=SimpleNamespace(known_issues=[]))
    experiments = Experiments(session, worker, Check(case, Target("cpu")), seconds=300)
    experiments.reproduce()
    return find_trigger(experiments, simplified(experiments, case)), experiments


def test_a_stride_fault_is_shrunk_and_gets_its_trigger():
    def is_wrong(case):
        k, v = (case.placements()[name] for name in "kv")
        return case.problem.kv_len > 128 and k.strides[2] != v.strides[2]

    case = Case.of(dtype="bf16", kv_len=140, mask="holes", grads="qkv", q_layout="sbhd", v_layout="packed_qkv")
    trigger, experiments = trigger_of(case, is_wrong)
    assert smallest(experiments, simplified(experiments, case)).id == "fp32-b1-h2-lq1-lk129-d1-v:bshd"
    assert trigger.needs == ["V's row stride to differ from K's", "Lk > 128"]
    assert {"dtype", "mask", "Lq"} <= set(trigger.irrelevant)
    assert "[--where 'v_row_stride_differs=true and kv_len=129..']" in str(trigger)


def test_a_stride_fault_gets_a_guard_and_a_script_that_passes_once_it_is_fixed(shrunk, tmp_path):
    case = Case.from_id("fp32-b1-h2-lq1-lk129-d1-v:bshd")
    diagnosis = shrunk(backend_name("layout/value-with-key-row-stride"), case, seconds=0)
    assert (diagnosis.fixing_guards, diagnosis.other_backends["math"]) == (["contiguous-qkv"], "right")
    script = (tmp_path / "repro.py").read_text()
    fixed = "\n".join(line for line in script.splitlines() if "planted" not in line)
    exec(fixed, {"attention": F.scaled_dot_product_attention})


@pytest.mark.parametrize(
    ("axes", "is_wrong", "needs"),
    [
        (
            {"kv_len": 257, "dtype": "bf16"},
            lambda case: case.problem.dtype in ("fp16", "bf16") and case.problem.kv_len % 64 == 1,
            ["dtype bf16 or fp16", "Lk % 64 = 1"],
        ),
        (
            {"heads": 4, "kv_heads": 2, "head_dim": 20},
            lambda case: case.problem.heads > case.problem.kv_heads and case.problem.head_dim % 8 > 0,
            ["GQA", "D % 8 != 0"],
        ),
        (
            {"scale": 0.5, "after": Case.of()},
            lambda case: bool(case.after) and case.after.problem.effective_scale != case.problem.effective_scale,
            ["an earlier call that differs in scale"],
        ),
    ],
)
def test_a_printed_trigger_can_be_pasted_into_where_and_into_a_known_issue(axes, is_wrong, needs, tmp_path):
    trigger, experiments = trigger_of(Case.of(**axes), is_wrong)
    assert trigger.needs == needs
    (pasted,) = re.findall(r"\[--where (.*?)\]", str(trigger))
    tried = list(experiments.results)
    assert matching(tried, shlex.split(pasted)) == list(filter(is_wrong, tried))
    (path := tmp_path / "issues.toml").write_text(f"{ISSUE}where = {pasted}")
    (issue,) = load_known_issues([Path("none"), path])
    assert [issue.covers(result) for result in experiments.results.values()] == list(map(is_wrong, tried))


def test_a_failure_that_needs_an_earlier_call_keeps_it(shrunk):
    diagnosis = shrunk(backend_name("state/plan-ignores-scale"), Case.of(scale=0.5, after=Case.of()), seconds=0)
    assert diagnosis.explanation == "the default scale is used"
    assert "# the earlier call" in diagnosis.reproduction.source


def test_experiments_on_a_flaky_failure_are_repeated_until_it_would_show():
    calls = itertools.count(1)
    trigger, experiments = trigger_of(
        Case.of(grads="q"), lambda case: next(calls) % 3 == 0 and bool(case.problem.grads)
    )
    assert (experiments.rate, trigger.needs) == ((6, 20), ["a backward"])


def test_a_flaky_failure_has_its_rate_and_a_script_that_repeats_the_call(session, tmp_path):
    check = Check(Case.of(batch=1, heads=1, q_len=2, head_dim=1), Target("sample_kernels:sometimes_off"))
    experiments = Experiments(session, session.workers()[0], check, seconds=300)
    diagnosis = Diagnosis(check, experiments.reproduce(), experiments.rate)
    assert bug_report.facts(diagnosis)["flaky"].endswith("of 20 attempts fail")
    assert "the same call gave another output" in write_reproduction(experiments, [check.case], tmp_path).output


def test_real_values_are_cut_down_and_go_beside_the_script(shrunk, tmp_path):
    q, k, v = torch.randn(3, 2, 2, 3, 4)
    v[1, 0, 1, 2] = 1234
    with capture(tmp_path / "real.jsonl", values=True):
        F.scaled_dot_product_attention(q, k, v)
    diagnosis = shrunk("sample_kernels:wrong_on_one_value", suite(tmp_path / "real.jsonl")[0])
    (kept,) = suite(tmp_path / "capture.jsonl")
    assert (kept.id, kept.problem.score_shape) == (diagnosis.smallest.case, (1, 1, 1, 1))
    assert 1234 in kept.inputs().v
    assert "the captured values" in bug_report.facts(diagnosis)["trigger"]
    assert diagnosis.reproduction.files == ["values.bin"]
    captured.opened.clear()


@pytest.mark.slow
def test_a_models_failure_is_shrunk_from_its_wrong_call(shrunk):
    pytest.importorskip("diffusers")
    case = Case.of(model="unet", q_len=16, kv_len=9, heads=2, mask="padding")
    diagnosis = shrunk("sample_kernels:masks_only_the_first_row", case)
    assert "a mask whose query dim is 1" in diagnosis.trigger.needs
    assert diagnosis.explanation == "the mask is applied to the first row alone"
    assert "attn2" in bug_report.facts(diagnosis)["what"]
    assert "expand-mask" in diagnosis.fixing_guards


def test_a_found_trigger_is_compared_with_the_planted_one():
    assert differences("indexing/grid-too-small", ["heads > 30", "Lk > 1"]) == ["lacks heads > 31", "adds heads > 30"]


def test_a_crash_in_a_run_gets_a_script_and_a_report(cli_here, tmp_path):
    crash = make_result("crash", Case.of(q_len=5, causal=True).id, "sample_kernels:segfaults", kind="crash")
    store(make_run(crash), tmp_path / "a-lq5")  # A folder's name may look like a case's.
    assert cli_here("shrink", "a-lq5", "--backend", crash.backend, "--minutes", 0, "--out", "out").returncode == 0
    report, script = ((tmp_path / "out" / name).read_text() for name in ("bug-report.md", "repro.py"))
    assert script in report
    assert torch.__version__ in report
    environ = {**os.environ, "PYTHONPATH": str(TESTS)}
    assert subprocess.run([sys.executable, "out/repro.py"], env=environ, check=False).returncode < 0


def test_a_case_that_passes_is_no_reproduction(cli_here, tmp_path):
    done = cli_here("shrink", Case.of().id, "--backend", "math", "--out", "out")
    assert (done.returncode, "0 of 20 attempts fail" in done.stdout) == (2, True)
    assert not list((tmp_path / "out").iterdir())


def test_dependent_axes_follow_a_change():
    case = Case.of(mask="holes", mask_type="additive", mask_layout="bshd", grads="qm", after=Case.of(scale=1))
    assert changed(case, mask="none", heads=1) == Case.of(heads=1, grads="q", after=Case.of(heads=1, scale=1))
    assert changed(case, causal=True) is None


def test_the_fuzzer_simplifies_a_declined_case_step_by_step():
    *_, simplest = simpler_cases(Case.of(rank=3, batch=1, dropout=0.1))
    assert (simplest.problem.rank, simplest.problem.dropout) == (4, 0)


def test_the_fuzzer_finds_a_fault_and_writes_it_as_a_suite(cli_here, tmp_path, monkeypatch):
    monkeypatch.setattr("sdpa_harness.cli.diagnosing.DEFAULT_SECONDS", 0)
    backend = ("--backend", "sample_kernels:v_with_k_row_stride", "--jobs", 1)
    done = cli_here("fuzz", *backend, "--cases", 6, "--seed", 3, "--out", "out")
    assert done.returncode == 1, done.stderr
    assert (tmp_path / "out/shrunk").exists()
    cli_here("run", "--suite", "out/findings.toml", *backend, "--guard", "none", "--out", "again")
    assert {result.status for result in read_run(tmp_path / "again").results} == {"fail"}
