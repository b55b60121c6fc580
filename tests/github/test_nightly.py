"""Takes the manual's nightly through the real steps of the reusable workflow, and tests the choice of our own legs."""

import datetime
import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from mock_github import FORK
from team_repository import NIGHTLY, WRONG_KERNEL, Rendered, examples
from workflow_runner import git

from folders import ROOT
from sdpa_harness.errors import UsageError
from sdpa_harness.github import nightly

(EXAMPLE,) = examples(NIGHTLY)
TINY = EXAMPLE.replace("    with:\n", "    with:\n      args: --suite tiny.toml\n")
RUNS = "sdpa-runs.nightly"


def published(run, name):
    return run.github.files(run.artifacts["sdpa-report"])[name].decode()


@pytest.mark.slow
def test_two_nights_of_two_legs(repository, github):
    assert len(EXAMPLE.splitlines()) <= 20
    repository.commit({NIGHTLY: TINY})
    first = repository.start(NIGHTLY, "schedule").execute()
    assert first.exit_codes == [0, 0, 0, 0, 0]
    assert Rendered(first.jobs[-1].summary).verdict == "OK"
    assert ["-m venv" in job.log and "pip install torch==2.13.0" in job.log for job in first.jobs[1:4]] == [1, 1, 0]
    runs = github.files(first.artifacts[RUNS])
    assert {"cuda/results.jsonl", "rocm/results.jsonl", "rocm/results.jsonl.parquet"} <= runs.keys()

    # These would give a warning if they were read, and only the last one is.
    damaged = {"rocm/results.jsonl": "{"}
    github.add_artifact(first.facts | {"id": 1, "head_repository_id": FORK["id"]}, RUNS, damaged)
    github.add_artifact(first.facts | {"id": 2, "head_branch": "other"}, RUNS, damaged)
    github.add_artifact(first.facts | {"id": 3}, RUNS, damaged)["expired"] = True
    github.add_artifact(first.facts | {"id": 4}, RUNS, damaged)

    repository.commit({"my_kernel.py": WRONG_KERNEL})
    second = repository.start(NIGHTLY, "schedule").execute(lambda name, matrix: matrix.get("shard") != "2/2")
    report, history = Rendered(published(second, "report.md")), published(second, "history.md")
    assert (second.exit_codes, report.verdict) == ([0, 0, 0, 2], "INCOMPLETE")
    assert "cuda has no result: shard 2/2 left no run" in report.text
    assert "my_kernel:attention" in report.text
    assert second.log.count("::warning::") == 1
    assert history in second.jobs[-1].summary
    assert re.findall(r"(cuda|rocm) on \S+: (\d) run", history) == [("cuda", "1"), ("rocm", "2")]

    second.execute(lambda name, matrix: name != "shard" or matrix["shard"] == "2/2")
    assert (second.exit_codes, Rendered(published(second, "report.md")).verdict) == ([0, 0, 1], "FAILED")
    assert "<failure" in published(second, "junit.xml")
    assert "<title>" in published(second, "history.html")


@pytest.mark.slow
def test_a_leg_that_is_not_what_it_should_be_is_a_gap(repository):
    legs = [
        {"name": "elsewhere", "install": "true", "platform": "rocm-.*"},
        {"name": "uninstalled", "install": 'test "$FLAG" != 1', "env": {"FLAG": 1}},
        {"name": "mistyped", "container": "image", "args": "--backend my_kernel:missing"},
    ]
    workflow = yaml.safe_load(TINY)
    workflow["jobs"]["nightly"]["with"]["legs"] = json.dumps([leg | {"runner": "any"} for leg in legs])
    repository.commit({NIGHTLY: yaml.safe_dump(workflow)})
    run = repository.start(NIGHTLY, "schedule").execute()
    report = Rendered(run.jobs[-1].summary)
    assert (run.exit_codes, report.verdict) == ([0, 0, 1, 2, 2], "INCOMPLETE")
    for cause in ("does not match rocm-.*", "uninstalled has no result", "my_kernel:missing"):
        assert cause in report.text
    homes = [job.folder / "home" for job in run.jobs]
    (in_container,) = [home for home in homes if (home / ".gitconfig").exists()]
    assert (in_container, git(in_container, "config", "--file=.gitconfig", "safe.directory")) == (homes[3], "*")


@pytest.mark.slow
def test_a_leg_that_fails_early_in_a_second_attempt_is_a_gap(repository):
    workflow = yaml.safe_load(TINY)
    legs = [{"name": "a", "runner": "any", "install": 'test "$GITHUB_RUN_ATTEMPT" = 1'}]
    workflow["jobs"]["nightly"]["with"]["legs"] = json.dumps(legs)
    repository.commit({NIGHTLY: yaml.safe_dump(workflow)})
    run = repository.start(NIGHTLY, "schedule")
    assert [Rendered(run.execute().jobs[-1].summary).verdict for _ in range(2)] == ["OK", "INCOMPLETE"]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def jobs_of(legs):
        variables = {"LEGS": legs, "GITHUB_OUTPUT": str(tmp_path / "output"), "GITHUB_WORKFLOW_REF": "nightly.yml@main"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        nightly.plan()
        return json.loads((tmp_path / "output").read_text().splitlines()[0].removeprefix("jobs="))

    return jobs_of


@pytest.mark.parametrize(
    ("legs", "message"),
    [
        ("[{name: a, runner: r, install: i, shard: 2}]", "unknown field `shard`"),
        ("[{name: a, install: i}]", "missing required field `runner`"),
        ("[{name: a, runner: r}]", "a needs `container` or `install`"),
        ("[{name: a/b, runner: r, install: i}]", r"\.name"),
        ("[{name: a, runner: r, install: i, shards: 0}]", r"\.shards"),
        ("[{name: a, runner: r, install: i, platform: '('}]", "no regular expression"),
        ("[{name: a, runner: r, install: i}, {name: A, runner: r, install: i}]", "two are named a"),
        ("[{name: a, runner: r, install: i, shards: 256}, {name: b, runner: r, install: i}]", "at most 256"),
        ("[]", "the list is empty"),
        ("[{name: a", "legs: "),
    ],
)
def test_bad_legs_are_refused_by_name(plan, legs, message):
    with pytest.raises(UsageError, match=message):
        plan(legs)


def choose_legs(stable, nightly):
    def matrix(versions):
        builds = []
        for kind, version in map(str.split, versions):
            toolkit = f"cu{version.replace('.', '')}" if kind == "cuda" else f"rocm{version}"
            builds.append({"gpu_arch_type": kind, "gpu_arch_version": version, "desired_cuda": toolkit})
        return json.dumps({"include": [each | {"stable_version": "2.14.1"} for each in builds]})

    environ = os.environ | {"STABLE_BUILDS": matrix(stable), "NIGHTLY_BUILDS": matrix(nightly)}
    return subprocess.run([sys.executable, ROOT / ".ci/nightly_legs.py"], env=environ, capture_output=True, text=True)


def test_our_channels_get_the_newest_toolkit_that_both_have(plan):
    shared = ["cuda 12.6", "cuda 13.2", "rocm 7.2", "rocm 7.14"]
    output = choose_legs(shared, [*shared, "cuda 13.4", "rocm 10.0"]).stdout
    installs = {job["name"]: job["install"] for job in plan(output.removeprefix("legs="))}
    assert len(installs) == 6
    assert "/whl/cu132 && python3 .ci/require_torch.py 2.14.1 cu132" in installs["cuda-stable"]
    assert "/whl/nightly/cu132 && python3 .ci/require_torch.py nightly cu132" in installs["cuda-nightly"]
    assert all(command.endswith("rocm7.14") for name, command in installs.items() if name.startswith("rocm"))
    assert "no common version of rocm" in choose_legs(shared, ["cuda 13.2", "rocm 10.0"]).stderr


@pytest.mark.parametrize(
    ("wanted", "version", "needs"),
    [
        ("2.14.1", "2.14.1+rocm7.14", None),
        ("2.14.1", "2.13.0+rocm7.14", "the latest release"),
        ("2.14.1", "2.14.1+rocm7.2", "a rocm7.14 build"),
        ("nightly", "2.15.0.dev{today}+rocm7.14", None),
        ("nightly", "2.15.0.dev20200828+rocm7.14", "a nightly of the last 7 days"),
        ("nightly", "2.14.1+rocm7.14", "a nightly of the last 7 days"),
    ],
)
def test_our_leg_fails_unless_its_torch_is_what_its_name_says(tmp_path, wanted, version, needs):
    (tmp_path / "torch-0.dist-info").mkdir()
    version = version.format(today=f"{datetime.date.today():%Y%m%d}")
    (tmp_path / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    command = [sys.executable, ROOT / ".ci/require_torch.py", wanted, "rocm7.14"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == bool(needs)
    assert (needs or "") in done.stderr
