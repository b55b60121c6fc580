"""Runs the workflows' own scripts, on the CPU and a tiny suite."""

import datetime
import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from builders import store
from folders import ROOT
from sdpa_harness.results.runs import read_run

WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").glob("*.yml")}
CHOOSE, VERIFY = "Choose the newest wheels", "Verify that this leg is what its name says"
FETCH = "Fetch earlier nights"
SCRIPTS = {
    (name, step["name"]): step["run"]
    for name, workflow in WORKFLOWS.items()
    for job in workflow["jobs"].values()
    for step in job.get("steps", ())
    if "sdpa-harness " in step.get("run", "") or step.get("name") in ("Summarize", CHOOSE, FETCH)
}

# It lists two nights, and the second has left no artifact.
FAKE_GH = """#!/bin/sh
if [ "$2" = list ]; then echo 11; echo 12; else cp -r "artifacts/$3" "$7"; fi
"""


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
    nightly = [CHOOSE, VERIFY, "Check", "Merge", "Report", FETCH, "History"]
    tested = {"pr": ["Check", "Summarize"], "pr-comment": ["Render"], "nightly": nightly}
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

    earlier = read_run(tmp_path / "out/runs/cpu-stable")
    earlier.header.started -= datetime.timedelta(days=1)
    earlier.results[0].status = "crash"
    store(earlier, tmp_path / "artifacts/11/cpu-stable")
    (tmp_path / "gh").write_text(FAKE_GH)
    (tmp_path / "gh").chmod(0o755)
    assert [step("nightly", FETCH, HISTORY_DAYS="30"), step("nightly", "History")] == [0, 0]
    assert "Causes: 1 fixed." in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "history/history.html").exists()
    assert (tmp_path / "out/runs/cpu-stable/results.jsonl.parquet").exists()


@pytest.mark.parametrize(("kind", "wheels"), [("rocm", "rocm10.0"), ("cuda", "cu132")])
def test_a_leg_takes_the_newest_wheels_that_pytorch_builds(step, tmp_path, kind, wheels):
    versions = {"cpu": "", "cu126": "12.6", "cu132": "13.2", "rocm10.0": "10.0", "rocm7.14": "7.14"}
    kinds = {"cp": "cpu", "cu": "cuda", "ro": "rocm"}
    builds = [
        {"desired_cuda": name, "gpu_arch_type": kinds[name[:2]], "gpu_arch_version": number, "stable_version": "2.14.1"}
        for name, number in versions.items()
    ]
    assert step("nightly", CHOOSE, BUILDS=json.dumps({"include": builds}), KIND=kind, GITHUB_ENV="env") == 0
    assert (tmp_path / "env").read_text().split() == [f"WHEELS={wheels}", "LATEST=2.14.1"]


@pytest.mark.slow  # Listing the backends imports transformers and diffusers.
def test_a_leg_reads_its_platform_and_torch_from_the_harness(step):
    latest, _, wheels = torch.__version__.partition("+")
    leg = {"DEVICE": "cpu", "WHEELS": wheels, "LATEST": latest}
    assert [step("nightly", VERIFY, **leg, RUN=name) for name in ("cpu-stable", "cuda-stable")] == [0, 2]


@pytest.mark.parametrize(
    ("run", "platform", "version", "code"),
    [
        ("rocm-ck-stable", "rocm-gfx942-ck", "2.14.1+rocm7.14", 0),
        ("rocm-ck-stable", "rocm-gfx942", "2.14.1+rocm7.14", 2),
        ("rocm-aotriton-stable", "rocm-gfx90a", "2.14.1+rocm7.14", 0),
        ("rocm-aotriton-stable", "rocm-gfx942-ck", "2.14.1+rocm7.14", 2),
        ("rocm-aotriton-stable", "rocm-gfx942", "2.13.0+rocm7.14", 2),
        ("rocm-aotriton-stable", "rocm-gfx942", "2.14.1+rocm7.2", 2),
        ("rocm-aotriton-nightly", "rocm-gfx942", "2.15.0.dev{today}+rocm7.14", 0),
        ("rocm-aotriton-nightly", "rocm-gfx942", "2.15.0.dev20260828+rocm7.14", 2),
        ("rocm-aotriton-nightly", "rocm-gfx942", "2.14.1+rocm7.14", 2),
        ("cuda-stable", "rocm-gfx942", "2.14.1+rocm7.14", 2),
    ],
)
def test_a_leg_fails_unless_it_has_what_its_name_says(step, tmp_path, run, platform, version, code):
    version = version.format(today=f"{datetime.date.today():%Y%m%d}")
    (tmp_path / "sdpa-harness").write_text(f"#!/bin/sh\necho 'Backends on cuda ({platform}), torch {version}'\n")
    assert step("nightly", VERIFY, DEVICE="cuda", RUN=run, WHEELS="rocm7.14", LATEST="2.14.1") == code
