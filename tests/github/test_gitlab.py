"""Runs the script of the manual's GitLab job in a shallow clone, as a merge request's pipeline has."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml
from team_repository import WRONG_KERNEL, Rendered, examples
from workflow_runner import git

from warm_python import SOURCE_PATH


@pytest.mark.slow
def test_a_regression_fails_the_job_and_is_in_its_test_report(repository, tmp_path):
    job, clone = yaml.safe_load(examples(".gitlab-ci.yml")[0])["attention"], tmp_path / "clone"
    base = git(repository.folder, "rev-parse", "HEAD")
    repository.commit({"my_kernel.py": WRONG_KERNEL})
    git(tmp_path, "clone", "-q", "--depth=1", f"file://{repository.folder}", clone)
    commands = ["pip() { :; }", f'sdpa-harness() {{ {shlex.quote(sys.executable)} -m sdpa_harness "$@"; }}']
    environ = os.environ | {"PYTHONPATH": SOURCE_PATH, "CI_MERGE_REQUEST_DIFF_BASE_SHA": base}
    for part in ("script", "after_script"):
        assert subprocess.run(["bash", "-ec", "\n".join(commands + job[part])], cwd=clone, env=environ).returncode == 1
    assert "<failure" in (clone / job["artifacts"]["reports"]["junit"]).read_text()
    assert Rendered((clone / "sdpa-run/report.md").read_text()).verdict == "FAILED"
