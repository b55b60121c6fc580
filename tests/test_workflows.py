"""Runs the workflows' own scripts, on the CPU and a tiny suite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").glob("*.yml")}
SCRIPTS = {
    (name, step["name"]): step["run"]
    for name, workflow in WORKFLOWS.items()
    for job in workflow["jobs"].values()
    for step in job["steps"]
    if "sdpa-harness " in step.get("run", "") or step.get("name") == "Summarize"
}


@pytest.fixture
def step(tmp_path):
    (tmp_path / "tiny.toml").write_text("q_len = [3, 20]\nkv_len = 40")
    (command := tmp_path / "sdpa-harness").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m sdpa_harness "$@"\n')
    command.chmod(0o755)
    environ = {
        **os.environ,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(str(ROOT / root) for root in ("harness", "cases")),
        "GITHUB_STEP_SUMMARY": "summary.md",
        "RUNNER_TEMP": str(tmp_path),
        "SUITE": "tiny.toml",
    }

    def run(workflow, name, **variables):
        script = SCRIPTS[workflow, name]
        return subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environ | variables).returncode

    return run


def test_no_step_calls_the_harness_untested():
    tested = {"pr": ["Check", "Summarize"], "pr-comment": ["Render"], "nightly": ["Check", "Merge", "Report"]}
    assert SCRIPTS.keys() == {(workflow, name) for workflow, names in tested.items() for name in names}


def test_only_the_workflow_that_runs_trusted_code_may_write():
    writers = [name for name, workflow in WORKFLOWS.items() if "write" in workflow["permissions"].values()]
    assert writers == ["pr-comment"]
    assert not any("ref" in step.get("with", {}) for step in WORKFLOWS["pr-comment"]["jobs"]["comment"]["steps"])


def test_the_nightly_report_expects_what_the_matrix_makes():
    nightly = WORKFLOWS["nightly"]
    matrix = nightly["jobs"]["shard"]["strategy"]["matrix"]
    assert nightly["env"]["RUNS"].split() == [
        f"{each}-{torch}" for each in matrix["target"] for torch in matrix["torch"]
    ]
    assert matrix["shard"] == list(range(1, nightly["env"]["SHARDS"] + 1))


def test_a_pull_request(step, tmp_path):
    assert step("pr-comment", "Render") == 0
    assert "no readable run" in (tmp_path / "report/report.md").read_text()
    assert [step("pr", "Check"), step("pr", "Summarize"), step("pr-comment", "Render")] == [0, 0, 0]
    for name in ("summary.md", "report/report.md"):
        assert (tmp_path / name).read_text().startswith("# SDPA harness: OK")


def test_a_night(step, tmp_path):
    shared = {"DEVICE": "cpu", "REQUIRED": "cpu math", "RUN": "cpu-stable", "SHARDS": "2"}
    assert step("nightly", "Check", **shared, SHARD="1") == 0
    assert step("nightly", "Merge", RUNS="cpu-stable") == 2
    assert step("nightly", "Check", **shared, SHARD="2") == 0
    assert [step("nightly", "Merge", RUNS="cpu-stable"), step("nightly", "Report")] == [0, 0]
    assert "# SDPA harness: OK" in (tmp_path / "summary.md").read_text()
    assert not (tmp_path / "baselines").exists()
