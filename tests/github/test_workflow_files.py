"""Holds rules that all our workflows and actions must keep."""

import os
import shutil
import subprocess

import msgspec
import pytest
import yaml
from team_repository import CHECK, COMMENT, NIGHTLY, examples

from folders import ROOT
from sdpa_harness.github.nightly import Leg
from warm_python import REAL_PYTHON, SOURCE_PATH

WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").glob("*.yml")}
ACTIONS = [yaml.safe_load((ROOT / path / "action.yml").read_text()) for path in (".", ".github/actions/install")]


def test_no_value_is_pasted_into_a_script():
    owners = [job for each in WORKFLOWS.values() for job in each["jobs"].values()] + [each["runs"] for each in ACTIONS]
    scripts = [step["run"] for owner in owners for step in owner.get("steps", ()) if "run" in step]
    assert scripts
    assert [script for script in scripts if "${{" in script] == []


def test_only_the_workflow_that_runs_the_default_branch_may_write():
    def may_write(workflow):
        return any("write" in each.get("permissions", {}).values() for each in (workflow, *workflow["jobs"].values()))

    assert [name for name, workflow in WORKFLOWS.items() if may_write(workflow)] == ["pr-comment"]
    assert not any("ref" in step["with"] for step in WORKFLOWS["pr-comment"]["jobs"]["comment"]["steps"])


def test_the_manual_has_a_row_for_each_input_and_key():
    names = [*ACTIONS[0]["inputs"], *WORKFLOWS["reusable-nightly"][True]["workflow_call"]["inputs"]]
    names += [field.name for field in msgspec.structs.fields(Leg)]
    assert [name for name in names if f"\n| `{name}` |" not in (ROOT / "docs/ci.md").read_text()] == []


def test_the_steps_import_no_torch():
    code = (
        "import sys; from sdpa_harness.github import comment, nightly, pull_request; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([REAL_PYTHON, "-c", code], env=os.environ | {"PYTHONPATH": SOURCE_PATH}).returncode == 0


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_manual_s_workflows_pass_actionlint():
    for example in (each for path in (CHECK, COMMENT, NIGHTLY) for each in examples(path)):
        done = subprocess.run(["actionlint", "-"], input=example, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "")
