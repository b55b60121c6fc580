"""AOTriton's source is not ours to commit. With AOTRITON_CLONE set to a clone of it, these tests run its releases."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from folders import ROOT, TESTS
from library_runs import issues_reproduced
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.devices import HOST
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.runs import read_run

VARIABLE = "SDPA_HARNESS_AOTRITON"
RELEASES = {"old": "0.10b", "new": "0.13b"}
SMALL = "b1-h1-lq20-lk40-d16"
TRIGGERS = {
    "aotriton-value-row-stride": f"fp16-{SMALL}-v:padded",
    "aotriton-mask-rounded-in-forward": f"fp16-{SMALL}-mask:one_dead_row-mtype:additive-fill:-1e4-grad:qkv",
    "aotriton-padding-row-gradients": f"fp32-{SMALL}-mask:one_dead_row-mtype:additive-fill:-1e9-grad:qkv",
    "aotriton-negative-scale-gradients": f"bf16-{SMALL}-scale:-0.5-grad:qkv",
    "aotriton-zero-scale-with-mask": f"fp16-{SMALL}-scale:0-mask:all-grad:qkv",
}
RIGHT = ["bf16-b1-h2-hkv1-lq70-lk40-d24-causal-grad:qkv", f"bf16-{SMALL}-mask:holes-mtype:additive-grad:qkvm"]
GUIDE = re.findall(r"^SDPA_HARNESS_AOTRITON=.*$", (ROOT / "docs/own-model.md").read_text(), re.MULTILINE)


@pytest.fixture
def checkouts(tmp_path):
    if "AOTRITON_CLONE" not in os.environ:
        pytest.skip("needs a clone of ROCm/aotriton in AOTRITON_CLONE")
    for folder, tag in RELEASES.items():
        (tmp_path / folder).mkdir()
        files = subprocess.check_output(["git", "-C", os.environ["AOTRITON_CLONE"], "archive", tag])
        subprocess.run(["tar", "-x", "-C", tmp_path / folder], input=files, check=True)


@pytest.mark.parametrize(
    ("version", "reason"),
    [(None, "no checkout of ROCm/aotriton"), ((0, 9), "0.10b or later")],
)
def test_a_folder_that_will_not_do_is_named_with_the_reason(tmp_path, monkeypatch, version, reason):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert f"needs {VARIABLE}" in BUILT_IN["aotriton"].why_unavailable(HOST)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    if version:
        (tmp_path / "tritonsrc").mkdir()
        (tmp_path / "tritonsrc/fwd_kernel.py").touch()
        lines = (f"set(AOTRITON_VERSION_{part}_INT {number})\n" for part, number in zip("AB", version, strict=True))
        (tmp_path / "CMakeLists.txt").write_text("".join(lines))
        assert BUILT_IN["aotriton"].details()["aotriton"] == "0.9"
    assert reason in BUILT_IN["aotriton"].why_unavailable(HOST)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_harness_sees_an_issue_exactly_when_its_reproduction_fails(checkouts, cli, tmp_path, monkeypatch, release):
    words = [f"--case={case}" for case in (*TRIGGERS.values(), *RIGHT)]
    monkeypatch.setenv(VARIABLE, release)
    assert cli("run", *words, "--backend=aotriton", "--guard=none", "--out=out").returncode == 0
    results = {each.case: each for each in read_run(tmp_path / "out").results}
    assert {(results[case].status, results[case].kernel) for case in RIGHT} == {("pass", "triton-interpreter")}
    monkeypatch.chdir(tmp_path)
    failing = issues_reproduced(TRIGGERS)
    assert {name: results[case].known for name, case in TRIGGERS.items()} == {
        name: name if name in failing else None for name in TRIGGERS
    }


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a command of the guide as it stands."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def follow(line, *more):
        assignments, _, command = line.partition("sdpa-harness ")
        for assignment in assignments.split():
            monkeypatch.setenv(*assignment.split("="))
        return cli(*shlex.split(command), *more)

    return follow


@pytest.mark.slow
def test_the_guides_patch_is_needed_on_a_planted_fault_and_idle_with_its_condition(follow, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    shutil.copy(TESTS / "team_models.py", tmp_path / "planted.py")
    both = ("--patch=examples.modernbert:install_layout_guard", "--out=out")
    done = follow(GUIDE[0].replace("--backend aotriton", "--backend planted:wrong_on_a_strided_value"), *both)
    if "raised OSError" in done.stderr:
        pytest.skip("the model cannot be downloaded here")
    assert "in ModernBertModel.layers.0.attn: out[" in done.stdout
    assert {each.guard.rpartition(":")[2]: each.word for each in guard_verdicts(read_run(tmp_path / "out"))} == {
        "force_layout_guard": "needed",
        "install_layout_guard": "idle",
    }


@pytest.mark.slow
def test_the_guide_says_needed_then_not_needed_then_idle(checkouts, follow, tmp_path):
    for line, word, code in zip(GUIDE, ("needed", "not needed", "idle"), (1, 0, 1), strict=True):
        assert follow(line, "--out=out").returncode == code
        assert [each.word for each in guard_verdicts(read_run(tmp_path / "out"))] == [word]
