import re
import shlex
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

from builders import make_result
from sdpa_cases import Case, captured, grid, suite
from sdpa_cases.case import changed
from sdpa_cases.selection import matching
from sdpa_harness import capture
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.diagnose import wording
from sdpa_harness.diagnose.diagnosis import diagnose
from sdpa_harness.diagnose.fuzz import simpler_cases
from sdpa_harness.results.known_issues import load_known_issues
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest.faults import FAULTS
from sdpa_harness.selftest.planted import backend_name
from sdpa_harness.selftest.shrinking import TRIGGERS, differences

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
    return lambda backend, case: diagnose(session, session.workers()[0], Check(case, Target(backend)), tmp_path)


def test_a_stride_fault_gets_its_trigger_a_guard_and_a_script_that_passes_once_it_is_fixed(shrunk, tmp_path):
    fault = "layout/value-with-key-row-stride"
    case = Case.of(dtype="bf16", q_len=140, mask="holes", grads="qkv", q_layout="sbhd", v_layout="packed_qkv")
    diagnosis = shrunk(backend_name(fault), case)
    assert diagnosis.smallest.case == "fp32-b1-h2-lq1-lk129-d1-v:bshd"
    assert diagnosis.trigger.needs == ["V's row stride to differ from K's", "Lk > 128"]
    assert {"dtype", "mask", "Lq"} <= set(diagnosis.trigger.indifferent)
    assert (diagnosis.mending_guards, diagnosis.other_backends["math"]) == (["contiguous-qkv"], "right")
    script = (tmp_path / "repro.py").read_text()
    fixed = "\n".join(line for line in script.splitlines() if "planted" not in line)
    exec(fixed, {"attention": F.scaled_dot_product_attention})

    # What is printed can be pasted, as it is, after --where or into a known issue.
    (pasted,) = re.findall(r"\[--where (.*?)\]", wording.facts(diagnosis)["trigger"])
    others = grid(kv_len=[128, 129], v_layout=["contiguous", "padded"])
    assert matching([case, *others], shlex.split(pasted)) == [case, others[-1]]
    (path := tmp_path / "issues.toml").write_text(f"{ISSUE}where = {pasted}")
    issue = load_known_issues([path])[-1]
    assert [each for each in (case, *others) if issue.covers(make_result("fail", each.id))] == [case, others[-1]]


def test_a_failure_that_needs_an_earlier_call_keeps_it(shrunk):
    fault = "state/plan-ignores-scale"
    diagnosis = shrunk(backend_name(fault), Case.of(scale=0.5, after=Case.of()))
    assert differences(fault, diagnosis.trigger.needs) == []
    assert diagnosis.explanation == "the default scale is used"
    assert "# the earlier call" in diagnosis.reproduction.source


def test_a_flaky_failure_has_its_rate(shrunk):
    diagnosis = shrunk("sample_kernels:sometimes_off", Case.of(batch=1, heads=1, q_len=2, head_dim=1))
    assert 0 < diagnosis.rate[0] < diagnosis.rate[1] == 20
    assert wording.facts(diagnosis)["flaky"].endswith("of 20 attempts fail")
    assert "the same call gave another output" in diagnosis.reproduction.output


def test_real_values_are_cut_down_and_go_beside_the_script(shrunk, tmp_path):
    q, k, v = torch.randn(3, 2, 2, 6, 4)
    v[1, 0, 4, 2] = 1234
    with capture(tmp_path / "real.jsonl", values=True):
        F.scaled_dot_product_attention(q, k, v)
    diagnosis = shrunk("sample_kernels:wrong_on_one_value", suite(tmp_path / "real.jsonl")[0])
    (smallest,) = suite(tmp_path / "capture.jsonl")
    assert (smallest.id, smallest.problem.score_shape) == (diagnosis.smallest.case, (1, 1, 1, 1))
    assert 1234 in smallest.inputs().v
    assert "the captured values" in diagnosis.trigger.needs
    assert diagnosis.reproduction.files == ["values.bin"]
    captured.opened.clear()


@pytest.mark.slow
def test_a_models_failure_is_shrunk_from_its_wrong_call(shrunk):
    pytest.importorskip("diffusers")
    case = Case.of(model="unet", q_len=16, kv_len=9, heads=2, mask="padding")
    diagnosis = shrunk("sample_kernels:masks_only_the_first_row", case)
    assert "a mask whose query dim is 1" in diagnosis.trigger.needs
    assert diagnosis.explanation == "the mask is applied to the first row alone"
    assert "attn2" in wording.facts(diagnosis)["what"]
    assert "expand-mask" in diagnosis.mending_guards


def test_each_planted_fault_has_a_trigger():
    assert TRIGGERS.keys() == FAULTS.keys()
    assert differences("indexing/grid-too-small", ["heads > 30", "Lk > 1"]) == ["lacks heads > 31", "adds heads > 30"]


def test_a_crash_in_a_run_is_shrunk_to_a_script_and_a_report(cli, tmp_path):
    cli("run", "--backend", "mine:segfaults", "--case", Case.of(q_len=5, causal=True).id, "--out", "run")
    done = cli("shrink", "run", "--out", "out")
    assert (done.returncode, "needs Lq = 5 [--where 'q_len=5'];" in done.stdout) == (0, True)
    report, script = ((tmp_path / "out" / name).read_text() for name in ("bug-report.md", "repro.py"))
    assert script in report
    assert torch.__version__ in report
    assert subprocess.run([sys.executable, "out/repro.py"], cwd=tmp_path, env={}, check=False).returncode


def test_a_case_that_passes_is_no_reproduction(cli, tmp_path):
    done = cli("shrink", Case.of().id, "--out", "out")
    assert (done.returncode, "0 of 20 attempts fail" in done.stdout) == (2, True)
    assert not list((tmp_path / "out").iterdir())


def test_dependent_axes_follow_a_change():
    case = Case.of(mask="holes", mask_type="additive", mask_layout="bshd", grads="qm", after=Case.of(scale=1))
    assert changed(case, mask="none", heads=1) == Case.of(heads=1, grads="q", after=Case.of(heads=1, scale=1))
    assert changed(case, causal=True) is None


def test_the_fuzzer_simplifies_a_declined_case_step_by_step():
    *_, simplest = simpler_cases(Case.of(rank=3, batch=1, dropout=0.1))
    assert (simplest.problem.rank, simplest.problem.dropout) == (4, 0)


def test_the_fuzzer_finds_a_fault_and_writes_it_as_a_suite(cli, tmp_path):
    done = cli("fuzz", "--backend", "mine:v_with_k_row_stride", "--cases", 25, "--seed", 3, "--out", "out")
    assert done.returncode == 1, done.stderr
    assert (tmp_path / "out/shrunk").exists()
    cli(
        "run",
        "--suite",
        "out/findings.toml",
        "--backend",
        "mine:v_with_k_row_stride",
        "--guard",
        "none",
        "--out",
        "again",
    )
    assert {result.status for result in read_run(tmp_path / "again").results} == {"fail"}
